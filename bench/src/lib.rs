//! `pypto-serving bench`: a client of OpenAI's API that knows nothing else about the server.
//!
//! A *run* sends some requests under one [`Load`], and a *sweep* is several runs.
//!
//! ```text
//! prompts → load → server → reply → figures → table, JSON or chart
//! ```

mod chart;
mod figures;
mod load;
mod prompts;
mod reply;
mod server;
mod table;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::{Map, Value};
use tokio::signal::unix::{SignalKind, signal};

pub use self::figures::Report;
use self::figures::Tally;
pub use self::load::Load;
use self::prompts::Prompts;
use self::server::Server;

/// The server may be on the same cores.
const MAX_THREADS: usize = 4;

pub struct Bench {
    pub url: String,
    pub key: Option<String>,
    /// By default, the first that the server lists.
    pub model: Option<String>,
    pub chat: bool,
    pub stream: bool,
    pub input_tokens: usize,
    /// How many of those are the same in all requests of a run.
    pub shared_tokens: usize,
    pub max_tokens: u32,
    /// Set in every body, or taken out of it if they are null.
    pub extra_fields: Map<String, Value>,
    /// For each request.
    pub timeout: Duration,
    pub seed: Option<u64>,
    pub loads: Vec<Load>,
}

impl Bench {
    /// `watch` gets each run's name, and gives what is told how many of its requests have ended.
    /// A signal cuts it short, and the report then has what had ended.
    pub fn run<P: FnMut(u64, u64)>(&self, watch: impl Fn(String) -> P) -> Result<Report> {
        // Each open request takes a descriptor.
        let _ = getrlimit(Resource::RLIMIT_NOFILE)
            .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
        let threads =
            std::thread::available_parallelism().map_or(1, usize::from).div_ceil(2).min(MAX_THREADS);
        let mut runtime = match threads {
            1 => tokio::runtime::Builder::new_current_thread(),
            _ => tokio::runtime::Builder::new_multi_thread(),
        };
        let runtime = runtime.worker_threads(threads).enable_all().build()?;
        let report = runtime.block_on(self.sweep(watch));
        runtime.shutdown_background();
        report
    }

    async fn sweep<P: FnMut(u64, u64)>(&self, watch: impl Fn(String) -> P) -> Result<Report> {
        // Without a seed no prompt comes twice, so one bench cannot hit what another left in the prefix cache.
        let mut random = StdRng::seed_from_u64(self.seed.unwrap_or_else(rand::random));
        let server = Arc::new(Server::meet(self).await?);
        let prompts = Prompts::calibrate(&server, self, &mut random).await.context("the warm-up failed")?;

        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let mut report = Report::new(self, &server);
        for &load in &self.loads {
            let (prompts, mut tally, began) =
                (prompts.for_a_run(&mut random), Tally::default(), Instant::now());
            report.interrupted = tokio::select! {
                () = load.apply(&server, prompts, &mut random, &mut tally, watch(load.to_string())) => false,
                _ = interrupt.recv() => true,
                _ = terminate.recv() => true,
            };
            let run = tally.finish(load, began);
            // In a sweep, a run that was stopped before any answer would look like a collapse.
            if run.requests > 0 || report.runs.is_empty() {
                report.runs.push(run);
            }
            if report.interrupted {
                break;
            }
        }
        Ok(report)
    }
}

impl Report {
    /// Fails unless every request was sent and succeeded.
    pub fn verdict(&self) -> Result<()> {
        match self.runs.iter().map(|run| run.failed).sum() {
            _ if self.interrupted => {
                bail!("stopped by a signal; the figures are of the requests that had ended")
            }
            0_usize => Ok(()),
            failed => bail!(
                "{failed} of {} requests failed",
                self.runs.iter().map(|run| run.requests).sum::<usize>()
            ),
        }
    }
}

/// A server's text, cut to one short line that is safe in a terminal and in XML.
fn one_line(text: &str) -> String {
    const MAX_CHARS: usize = 200;
    let is_blank = |c: char| c.is_whitespace() || c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}');
    let line = text.split(is_blank).filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    line.char_indices().nth(MAX_CHARS).map_or(line.clone(), |(cut, _)| format!("{}…", &line[..cut]))
}
