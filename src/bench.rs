//! `pypto-serving bench`.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::value_parser;
use pypto_clients::bench::{self, BenchSettings, Load};
use pypto_common::log::{Format, Log};
use pypto_common::{OrRefuse, refuse};
use pypto_router::{Progress, Unit};
use serde_json::{Map, Value};

use crate::flags::{Seconds, api_key};

const MAX_COUNT: i64 = 1 << 24;
const MIN_REQUESTS: usize = 8;
/// By default each client sends enough requests that the start and the end of a run are not all of it.
const REQUESTS_PER_CLIENT: usize = 4;
const SECONDS_AT_A_RATE: f64 = 10.0;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Bench {
    /// The server's address
    #[arg(long, default_value = "127.0.0.1", help_heading = "Server")]
    host: String,
    /// The server's port
    #[arg(long, default_value_t = 8000, help_heading = "Server")]
    port: u16,
    /// In place of --host and --port, such as https://example.com/v1
    #[arg(long, conflicts_with_all = ["host", "port"], help_heading = "Server")]
    url: Option<String>,
    /// The server's key [env: PYPTO_API_KEY]
    #[arg(long, value_name = "KEY", help_heading = "Server")]
    api_key: Option<String>,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long, value_name = "NAME", help_heading = "Server")]
    model: Option<String>,

    /// Requests in each run [default: 4 for each client, or 10 seconds' worth at a rate; at least 8]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_COUNT), help_heading = "Load")]
    num_requests: Option<u32>,
    /// Requests that are open at once; a list such as 1,4,16 is a sweep [default: 1, or no limit at a rate]
    #[arg(short, long, value_name = "N", action = clap::ArgAction::Set, value_delimiter = ',', value_parser = value_parser!(u32).range(1..=MAX_COUNT), help_heading = "Load")]
    concurrency: Vec<u32>,
    /// Requests a second, at random times; a list is a sweep
    #[arg(long, value_name = "RATE", action = clap::ArgAction::Set, value_delimiter = ',', value_parser = rate, help_heading = "Load")]
    request_rate: Vec<f64>,

    /// Stream the answers, which measuring TTFT and the time between tokens needs
    #[arg(long, help_heading = "Requests")]
    stream: bool,
    /// Use /v1/chat/completions instead of /v1/completions
    #[arg(long, help_heading = "Requests")]
    chat: bool,
    /// The length of each prompt
    #[arg(long, value_name = "TOKENS", default_value_t = 128, value_parser = value_parser!(u32).range(1..=MAX_COUNT), help_heading = "Requests")]
    input_len: u32,
    /// How much of each prompt is a prefix that all prompts of a run share
    #[arg(long, value_name = "TOKENS", default_value_t = 0, help_heading = "Requests")]
    shared_prefix_len: u32,
    /// The length of each answer
    #[arg(long, value_name = "TOKENS", default_value_t = 128, value_parser = value_parser!(u32).range(1..=MAX_COUNT), help_heading = "Requests")]
    max_tokens: u32,
    /// More fields for each body; null takes one out
    #[arg(long, value_name = "JSON", value_parser = extra_fields, help_heading = "Requests")]
    extra_body: Option<Map<String, Value>>,
    /// Repeat the prompts and arrival times of another bench [default: new ones]
    #[arg(long, value_name = "N", help_heading = "Requests")]
    seed: Option<u64>,
    /// How long one request may take
    #[arg(long, value_name = "SECONDS", default_value = "600", help_heading = "Requests")]
    timeout: Seconds,

    /// Print JSON instead of a table
    #[arg(long, help_heading = "Output")]
    json: bool,
    /// Also draw the runs in this file
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    svg: Option<PathBuf>,
}

fn rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.trim().parse().ok().filter(|rate| (1e-3..=1e6).contains(rate));
    rate.ok_or("expected requests a second, from 0.001 to 1000000")
}

fn extra_fields(text: &str) -> Result<Map<String, Value>, String> {
    let fields: Map<_, _> =
        serde_json::from_str(text).map_err(|error| format!("expected a JSON object: {error}"))?;
    match ["model", "prompt", "messages", "stream"].into_iter().find(|&name| fields.contains_key(name)) {
        Some(name) => Err(format!("`{name}` is set by the other flags")),
        None if fields.get("max_tokens").is_some_and(|count| !count.is_null()) => {
            Err("`max_tokens` is set by --max-tokens".into())
        }
        None if fields.get("n").and_then(Value::as_u64) > Some(1) => {
            Err("`n` over 1 would mix the times of several answers; raise --concurrency instead".into())
        }
        None => Ok(fields),
    }
}

impl Bench {
    pub fn run(self) -> Result<()> {
        Log::stderr("bench".into(), Format::Text).install();
        if self.shared_prefix_len >= self.input_len {
            refuse!(
                "--shared-prefix-len is a part of --input-len, so it must be less than {}",
                self.input_len
            );
        }
        let cannot_write = |path: &Path| format!("cannot write --svg {}", path.display());
        if let Some(path) = &self.svg {
            check_writable(path).with_context(|| cannot_write(path)).or_refuse()?;
        }
        let is_bare_ipv6 = self.host.parse::<std::net::Ipv6Addr>().is_ok();
        let host = if is_bare_ipv6 { format!("[{}]", self.host) } else { self.host.clone() };
        if host.contains('/') {
            refuse!("--host {host:?}: expected a name or an address; --url takes a URL");
        }
        let loads = self.loads()?;
        let settings = BenchSettings {
            url: self.url.unwrap_or(format!("{host}:{}", self.port)),
            key: api_key(self.api_key)?,
            model: self.model,
            chat: self.chat,
            stream: self.stream,
            input_tokens: self.input_len as usize,
            shared_tokens: self.shared_prefix_len as usize,
            max_tokens: self.max_tokens,
            extra_fields: self.extra_body.unwrap_or_default(),
            timeout: self.timeout.0,
            seed: self.seed,
        };
        let report = bench::run(&settings, &loads, &|name| {
            let mut progress = Progress::new(name, Unit::Items);
            Box::new(move |done, total| progress.set(done, total))
        })?;

        let text = if self.json { serde_json::to_string_pretty(&report)? + "\n" } else { report.to_string() };
        let printed = std::io::stdout().write_all(text.as_bytes()).context("cannot print the report");
        if let Some(path) = &self.svg {
            fs::write(path, report.svg()?).with_context(|| cannot_write(path))?;
        }
        printed.and(report.ensure_success())
    }

    fn loads(&self) -> Result<Vec<Load>> {
        let load = |concurrency: Option<u32>, rate: Option<f64>| {
            let concurrency = concurrency.map(|clients| clients as usize);
            let by_rate = rate.map(|rate| (rate * SECONDS_AT_A_RATE) as usize);
            let usual = by_rate.unwrap_or(REQUESTS_PER_CLIENT * concurrency.unwrap_or(1)).max(MIN_REQUESTS);
            let requests = self.num_requests.map_or(usual, |requests| requests as usize);
            if let Some(clients) = concurrency.filter(|&clients| clients > requests && rate.is_none()) {
                tracing::warn!("{requests} requests cannot keep {clients} clients busy; -n sets more");
            }
            Load { requests, concurrency, rate }
        };
        Ok(match (&self.concurrency[..], &self.request_rate[..]) {
            ([], []) => vec![load(Some(1), None)],
            (limit @ ([] | [_]), rates @ [_, ..]) => {
                rates.iter().map(|&rate| load(limit.first().copied(), Some(rate))).collect()
            }
            (limits, rate @ ([] | [_])) => {
                limits.iter().map(|&limit| load(Some(limit), rate.first().copied())).collect()
            }
            _ => refuse!("a sweep is over --concurrency or over --request-rate, not both"),
        })
    }
}

/// Finds out now what would otherwise fail after the runs, and changes nothing.
fn check_writable(path: &Path) -> std::io::Result<()> {
    match fs::metadata(path) {
        // Opening a pipe just to try it would end its reader.
        Ok(found) if !found.is_file() && !found.is_dir() => Ok(()),
        Ok(_) => OpenOptions::new().append(true).open(path).map(drop),
        Err(_) => fs::File::create_new(path).and_then(|_| fs::remove_file(path)),
    }
}
