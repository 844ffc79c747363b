//! Turns the outputs of one run's requests into its throughput and latency metrics.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;

use super::output::RequestOutput;

/// The most error messages that are counted apart. A server may put a request's id into each.
const MAX_ERROR_KINDS: usize = 8;

/// The metrics of one run. Only requests that succeeded count towards its tokens, rates and times.
#[derive(Serialize)]
pub struct RunMetrics {
    pub concurrency: Option<usize>,
    pub request_rate: Option<f64>,
    /// The requests that ended, whether they succeeded or failed.
    pub requests: usize,
    pub failed: usize,
    /// How many requests failed with each message.
    pub errors: BTreeMap<String, usize>,
    pub duration_s: f64,
    pub prompt_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
    pub output_tokens: u64,
    pub requests_per_s: f64,
    pub output_tokens_per_s: f64,
    /// The time to first token (TTFT), with a sample for each request.
    #[serde(rename = "time_to_first_token_ms")]
    pub ttft_ms: Option<Distribution>,
    /// The inter-token latency (ITL), with a sample for each gap between two events that have tokens.
    #[serde(rename = "token_interval_ms")]
    pub itl_ms: Option<Distribution>,
    /// The time per output token (TPOT) after the first, with a sample for each request.
    #[serde(rename = "time_per_output_token_ms")]
    pub tpot_ms: Option<Distribution>,
    /// The end-to-end latency, with a sample for each request.
    pub latency_ms: Option<Distribution>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Distribution {
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
}

impl Distribution {
    /// Summarizes `samples`, if there are any. A percentile is interpolated between the two nearest samples.
    fn of(mut samples: Vec<f64>) -> Option<Self> {
        samples.sort_unstable_by(f64::total_cmp);
        let max = *samples.last()?;
        let percentile = |share: f64| {
            let place = share * (samples.len() - 1) as f64;
            let below = samples[place.floor() as usize];
            let above = samples[place.ceil() as usize];
            below + (above - below) * place.fract()
        };
        let mean = samples.iter().sum::<f64>() / samples.len() as f64;
        Some(Self { mean, p50: percentile(0.5), p90: percentile(0.9), p99: percentile(0.99), max })
    }
}

/// The counts and samples of a run that is still going.
pub struct MetricsCollector {
    began: Instant,
    last_success: Option<Instant>,
    errors: BTreeMap<String, usize>,
    prompt_tokens: Option<u64>,
    cached_tokens: Option<u64>,
    output_tokens: u64,
    ttfts_ms: Vec<f64>,
    itls_ms: Vec<f64>,
    tpots_ms: Vec<f64>,
    latencies_ms: Vec<f64>,
}

impl MetricsCollector {
    pub fn start() -> Self {
        Self {
            began: Instant::now(),
            last_success: None,
            errors: BTreeMap::new(),
            prompt_tokens: None,
            cached_tokens: None,
            output_tokens: 0,
            ttfts_ms: Vec::new(),
            itls_ms: Vec::new(),
            tpots_ms: Vec::new(),
            latencies_ms: Vec::new(),
        }
    }

    pub fn record(&mut self, outcome: Result<RequestOutput>) {
        let Err(error) = outcome.and_then(|output| self.record_output(&output)) else { return };
        let mut message = format!("{error:#}");
        if self.errors.len() >= MAX_ERROR_KINDS && !self.errors.contains_key(&message) {
            message = "other errors".into();
        }
        *self.errors.entry(message).or_default() += 1;
    }

    fn record_output(&mut self, output: &RequestOutput) -> Result<()> {
        let tokens = output.output_tokens()?;
        add_if_reported(&mut self.prompt_tokens, output.usage.prompt_tokens);
        add_if_reported(&mut self.cached_tokens, output.usage.cached_tokens());
        self.output_tokens = self.output_tokens.saturating_add(tokens);
        self.latencies_ms.push(milliseconds(output.latency));
        self.last_success = Some(Instant::now());
        self.ttfts_ms.extend(output.arrivals.first().copied().map(milliseconds));
        self.itls_ms.extend(output.arrivals.windows(2).map(|pair| milliseconds(pair[1] - pair[0])));
        if let [first, .., last] = output.arrivals[..]
            && tokens > 1
        {
            self.tpots_ms.push(milliseconds(last - first) / (tokens - 1) as f64);
        }
        Ok(())
    }

    /// Ends the run at its last success, so that waiting for a timeout or a signal does not lower its rates.
    pub fn finish(self, concurrency: Option<usize>, request_rate: Option<f64>) -> RunMetrics {
        let seconds = (self.last_success.unwrap_or_else(Instant::now) - self.began).as_secs_f64();
        let succeeded = self.latencies_ms.len();
        let failed = self.errors.values().sum();
        RunMetrics {
            concurrency,
            request_rate,
            requests: succeeded + failed,
            failed,
            errors: self.errors,
            duration_s: seconds,
            prompt_tokens: self.prompt_tokens,
            cached_tokens: self.cached_tokens,
            output_tokens: self.output_tokens,
            requests_per_s: succeeded as f64 / seconds,
            output_tokens_per_s: self.output_tokens as f64 / seconds,
            ttft_ms: Distribution::of(self.ttfts_ms),
            itl_ms: Distribution::of(self.itls_ms),
            tpot_ms: Distribution::of(self.tpots_ms),
            latency_ms: Distribution::of(self.latencies_ms),
        }
    }
}

/// Adds to a total that stays `None` until the server has reported a count.
fn add_if_reported(total: &mut Option<u64>, count: Option<u64>) {
    if let Some(count) = count {
        *total = Some(total.unwrap_or(0).saturating_add(count));
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_interpolated() {
        let times = Distribution::of(vec![400.0, 0.0, 200.0, 100.0, 1300.0]).unwrap();
        assert_eq!(
            [times.mean, times.p50, times.p90, times.p99].map(f64::round),
            [400.0, 200.0, 940.0, 1264.0]
        );
        assert_eq!(Distribution::of(Vec::new()), None);
    }

    #[test]
    fn events_of_several_tokens_lengthen_the_itl_but_not_the_tpot() {
        let mut output = RequestOutput::default();
        output.arrivals = [100, 120, 180].map(Duration::from_millis).into();
        output.usage = serde_json::from_str(r#"{"completion_tokens": 5}"#).unwrap();
        let mut metrics = MetricsCollector::start();
        metrics.record(Ok(output));
        let run = metrics.finish(Some(1), None);
        let means = [run.ttft_ms, run.itl_ms, run.tpot_ms].map(|times| times.unwrap().mean.round());
        assert_eq!(means, [100.0, 40.0, 20.0]);
    }
}
