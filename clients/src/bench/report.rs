//! The result of a whole benchmark. As JSON, it is the output of `--json`.

use anyhow::{Result, ensure};
use serde::Serialize;

use super::endpoint::Endpoint;
use super::metrics::RunMetrics;
use super::settings::BenchSettings;

/// The version of the JSON, which goes up when a field changes its meaning or is removed.
const FORMAT_VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Report {
    version: u32,
    pub(super) url: String,
    pub(super) model: String,
    pub(super) stream: bool,
    input_len: usize,
    shared_prefix_len: usize,
    max_tokens: u32,
    pub(super) interrupted: bool,
    pub(super) runs: Vec<RunMetrics>,
}

impl Report {
    pub(super) fn new(settings: &BenchSettings, endpoint: &Endpoint) -> Self {
        Self {
            version: FORMAT_VERSION,
            url: endpoint.url.to_string(),
            model: endpoint.model.clone(),
            stream: settings.stream,
            input_len: settings.input_tokens,
            shared_prefix_len: settings.shared_tokens,
            max_tokens: settings.max_tokens,
            interrupted: false,
            runs: Vec::new(),
        }
    }

    /// Fails unless every request was sent and succeeded.
    pub fn ensure_success(&self) -> Result<()> {
        ensure!(!self.interrupted, "stopped by a signal; the figures are of the requests that had ended");
        let failed = self.failed_requests();
        let requests: usize = self.runs.iter().map(|run| run.requests).sum();
        ensure!(failed == 0, "{failed} of {requests} requests failed");
        Ok(())
    }

    pub(super) fn failed_requests(&self) -> usize {
        self.runs.iter().map(|run| run.failed).sum()
    }

    /// Returns whether the runs differ in their request rate, and not in their concurrency.
    pub(super) fn is_rate_sweep(&self) -> bool {
        self.runs.iter().all(|run| run.request_rate.is_some() && run.concurrency == self.runs[0].concurrency)
    }

    /// Returns the request rate or the concurrency of `run`, whichever the sweep varies.
    pub(super) fn load_label(&self, run: &RunMetrics) -> String {
        match (run.request_rate, run.concurrency) {
            (Some(rate), _) if self.is_rate_sweep() => rate.to_string(),
            (_, Some(clients)) => clients.to_string(),
            _ => String::new(),
        }
    }

    /// Describes the input and output lengths in a few words.
    pub(super) fn workload(&self) -> String {
        let shared = match self.shared_prefix_len {
            0 => String::new(),
            tokens => format!(" ({tokens} shared)"),
        };
        format!("{} tokens in{shared}, {} out", self.input_len, self.max_tokens)
    }
}
