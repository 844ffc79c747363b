//! From replies to the figures of a report. As JSON, these types are the output of `--json`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;

use crate::reply::Reply;
use crate::server::Server;
use crate::{Bench, Load};

/// It goes up when a field changes its meaning or is removed.
const FORMAT_VERSION: u32 = 1;
/// A server may put a request's id into each message.
const MAX_ERROR_KINDS: usize = 8;

#[derive(Serialize)]
pub struct Report {
    version: u32,
    pub(crate) url: String,
    pub(crate) model: String,
    pub(crate) stream: bool,
    pub(crate) input_len: usize,
    pub(crate) shared_prefix_len: usize,
    pub(crate) max_tokens: u32,
    pub(crate) interrupted: bool,
    pub(crate) runs: Vec<Run>,
}

/// Only requests that succeeded count towards its tokens, rates and times.
#[derive(Serialize)]
pub struct Run {
    pub concurrency: Option<usize>,
    pub request_rate: Option<f64>,
    /// Those that ended.
    pub requests: usize,
    pub failed: usize,
    /// How many failed with each message.
    pub errors: BTreeMap<String, usize>,
    pub duration_s: f64,
    pub prompt_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
    pub output_tokens: u64,
    pub requests_per_s: f64,
    pub output_tokens_per_s: f64,
    pub time_to_first_token_ms: Option<Spread>,
    pub token_interval_ms: Option<Spread>,
    pub time_per_output_token_ms: Option<Spread>,
    pub latency_ms: Option<Spread>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
}

impl Report {
    pub(crate) fn new(bench: &Bench, server: &Server) -> Self {
        Self {
            version: FORMAT_VERSION,
            url: server.url.to_string(),
            model: server.model.clone(),
            stream: bench.stream,
            input_len: bench.input_tokens,
            shared_prefix_len: bench.shared_tokens,
            max_tokens: bench.max_tokens,
            interrupted: false,
            runs: Vec::new(),
        }
    }

    /// Whether the runs differ in their rate, and not in their concurrency.
    pub(crate) fn is_by_rate(&self) -> bool {
        self.runs.iter().all(|run| run.request_rate.is_some() && run.concurrency == self.runs[0].concurrency)
    }

    /// What tells `run` from the others.
    pub(crate) fn load_of(&self, run: &Run) -> String {
        let rate = run.request_rate.filter(|_| self.is_by_rate()).map(|rate| rate.to_string());
        rate.or(run.concurrency.map(|clients| clients.to_string())).unwrap_or_default()
    }

    /// The workload, in a few words.
    pub(crate) fn workload(&self) -> String {
        let shared = (self.shared_prefix_len > 0).then(|| format!(" ({} shared)", self.shared_prefix_len));
        format!("{} tokens in{}, {} out", self.input_len, shared.unwrap_or_default(), self.max_tokens)
    }
}

impl Spread {
    /// Percentiles lie on a line between the two nearest samples.
    fn of(mut samples: Vec<f64>) -> Option<Self> {
        samples.sort_unstable_by(f64::total_cmp);
        let max = *samples.last()?;
        let [p50, p90, p99] = [0.5, 0.9, 0.99].map(|share| {
            let place = share * (samples.len() - 1) as f64;
            let (below, above) = (samples[place.floor() as usize], samples[place.ceil() as usize]);
            below + (above - below) * place.fract()
        });
        Some(Self { mean: samples.iter().sum::<f64>() / samples.len() as f64, p50, p90, p99, max })
    }
}

/// A run so far. Its samples are in milliseconds.
#[derive(Default)]
pub struct Tally {
    errors: BTreeMap<String, usize>,
    prompt_tokens: Option<u64>,
    cached_tokens: Option<u64>,
    output_tokens: u64,
    first_tokens: Vec<f64>,
    intervals: Vec<f64>,
    mean_intervals: Vec<f64>,
    latencies: Vec<f64>,
    last_success: Option<Instant>,
}

impl Tally {
    pub fn add(&mut self, outcome: Result<Reply>) {
        if let Err(error) = outcome.and_then(|reply| self.add_reply(&reply)) {
            let message = format!("{error:#}");
            let has_room = self.errors.len() < MAX_ERROR_KINDS || self.errors.contains_key(&message);
            *self.errors.entry(if has_room { message } else { "other errors".into() }).or_default() += 1;
        }
    }

    fn add_reply(&mut self, reply: &Reply) -> Result<()> {
        let (tokens, ms) = (reply.output_tokens()?, |time: Duration| time.as_secs_f64() * 1e3);
        let add =
            |total: Option<u64>, more: Option<u64>| total.into_iter().chain(more).reduce(u64::saturating_add);
        self.prompt_tokens = add(self.prompt_tokens, reply.usage.prompt_tokens);
        self.cached_tokens = add(self.cached_tokens, reply.usage.cached_tokens());
        self.output_tokens = self.output_tokens.saturating_add(tokens);
        self.latencies.push(ms(reply.latency));
        self.last_success = Some(Instant::now());
        self.first_tokens.extend(reply.arrivals.first().copied().map(ms));
        self.intervals.extend(reply.arrivals.windows(2).map(|pair| ms(pair[1] - pair[0])));
        if let ([first, .., last], 2..) = (&reply.arrivals[..], tokens) {
            self.mean_intervals.push(ms(*last - *first) / (tokens - 1) as f64);
        }
        Ok(())
    }

    /// The run lasts until its last success, so that waiting for a timeout or a signal does not lower its rates.
    pub fn finish(self, load: Load, began: Instant) -> Run {
        let seconds = (self.last_success.unwrap_or_else(Instant::now) - began).as_secs_f64();
        let (succeeded, failed) = (self.latencies.len(), self.errors.values().sum());
        Run {
            concurrency: load.concurrency,
            request_rate: load.rate,
            requests: succeeded + failed,
            failed,
            errors: self.errors,
            duration_s: seconds,
            prompt_tokens: self.prompt_tokens,
            cached_tokens: self.cached_tokens,
            output_tokens: self.output_tokens,
            requests_per_s: succeeded as f64 / seconds,
            output_tokens_per_s: self.output_tokens as f64 / seconds,
            time_to_first_token_ms: Spread::of(self.first_tokens),
            token_interval_ms: Spread::of(self.intervals),
            time_per_output_token_ms: Spread::of(self.mean_intervals),
            latency_ms: Spread::of(self.latencies),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_interpolated() {
        let spread = Spread::of(vec![400.0, 0.0, 200.0, 100.0, 1300.0]).unwrap();
        assert_eq!(
            [spread.mean, spread.p50, spread.p90, spread.p99].map(f64::round),
            [400.0, 200.0, 940.0, 1264.0]
        );
        assert_eq!(Spread::of(Vec::new()), None);
    }

    #[test]
    fn events_of_several_tokens_lengthen_the_interval_but_not_the_time_per_token() {
        let (mut tally, mut reply) = (Tally::default(), Reply::default());
        reply.arrivals = [100, 120, 180].map(Duration::from_millis).into();
        reply.usage = serde_json::from_str(r#"{"completion_tokens": 5}"#).unwrap();
        tally.add(Ok(reply));
        let run = tally.finish(Load { requests: 1, concurrency: Some(1), rate: None }, Instant::now());
        let spreads = [run.time_to_first_token_ms, run.token_interval_ms, run.time_per_output_token_ms];
        assert_eq!(spreads.map(|spread| spread.unwrap().mean.round()), [100.0, 40.0, 20.0]);
    }
}
