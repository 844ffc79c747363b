//! Generation without a server, on the same engine.

mod batch;
mod prompts;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow};

pub use self::batch::generate_batch;
pub use self::prompts::generate_prompts;
use crate::health::Health;
use crate::launch::{Fallback, Launch, Service, Settings, Signals, block_on};
use crate::metrics::Metrics;
use crate::profile::{self, Kind, Span};

/// Loads the model, and hands it to `work` until that ends or a signal comes.
fn with_service(mut settings: Settings, work: impl AsyncFnOnce(Arc<Service>) -> Result<()>) -> Result<()> {
    if std::mem::take(&mut settings.worker.may_sleep) {
        tracing::warn!("No effect without a server: --enable-sleep-mode");
    }
    if settings.lora.dir.is_some() {
        tracing::warn!("No effect without a server: --lora-dir");
    }
    let (board, metrics) =
        (Health::board(settings.ranks.devices()), Metrics::new("pypto", "", settings.ranks.lane_count()));
    block_on(async {
        let mut signals = Signals::listen()?;
        let mut launch = Launch::begin(settings, Fallback::Greedy, board, Arc::new(metrics));
        let run = async {
            let Some(service) = launch.loaded().await else { return Ok(()) };
            profile::start().await?;
            let span = Span::begin(Kind::GENERATE);
            work(Arc::clone(&service)).await?;
            drop(span);
            // While the ranks are still there to answer their last steps.
            finish_trace().await
        };
        let outcome = tokio::select! {
            biased;
            signal = signals.next() => Err(anyhow!("stopped by {signal} before all prompts were done")),
            outcome = run => outcome,
        };
        let stopped = launch.stop().await;
        outcome.and(stopped).and(finish_trace().await)
    })
}

async fn finish_trace() -> Result<()> {
    profile::stop().await?.iter().for_each(profile::Summary::log);
    Ok(())
}

/// The last line of a run.
fn summary(tokens: usize, began: Instant) -> String {
    let seconds = began.elapsed().as_secs_f64();
    format!("[generate] {tokens} tokens in {seconds:.2}s ({:.1} tok/s)", tokens as f64 / seconds)
}
