//! Generation without a server, on the same engine. Every prompt is checked before any runs, and
//! the first failure cancels the rest.

mod batch;
mod prompts;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use futures_util::{StreamExt, stream};
use pypto_common::OrRefuse;

pub use self::batch::generate_batch;
pub use self::prompts::generate_prompts;
use crate::engine::{Delta, Engine};
use crate::health::Health;
use crate::launch::{Fallback, Launch, Settings, Signals, block_on};
use crate::metrics::Metrics;
use crate::profile::{self, Kind, Span};
use crate::request::{Ask, Intake, Prepared};

/// A prompt, and what messages call it.
struct Named<T> {
    name: String,
    prompt: T,
}

/// Loads the model, prepares each ask, and hands them to `work`.
fn with_engine(
    mut settings: Settings,
    asks: Vec<Named<Ask>>,
    work: impl AsyncFnOnce(&Engine, Vec<Named<Prepared>>) -> Result<()>,
) -> Result<()> {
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
            let preparer = Arc::clone(&service);
            let prompts = tokio::task::spawn_blocking(move || prepare(&preparer.intake, asks)).await??;
            profile::start().await?;
            let span = Span::begin(Kind::GENERATE);
            work(&service.engine, prompts).await?;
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

fn prepare(intake: &Intake, asks: Vec<Named<Ask>>) -> Result<Vec<Named<Prepared>>> {
    let prepare = |Named { name, prompt }: Named<Ask>| {
        // A batch reports the text as the model wrote it, markup and all.
        let prompt =
            intake.prepare(Ask { parse: false, ..prompt }).context(name.clone()).or_refuse()?.remove(0);
        Ok(Named { name, prompt })
    };
    asks.into_iter().map(prepare).collect()
}

/// The last line of a run.
fn summary(tokens: usize, began: Instant) -> String {
    let seconds = began.elapsed().as_secs_f64();
    format!("[generate] {tokens} tokens in {seconds:.2}s ({:.1} tok/s)", tokens as f64 / seconds)
}

/// Runs `prompts` together. `finished` is told how many have ended, and `answered` gets each
/// answer in the order of the prompts.
async fn run_all(
    engine: &Engine,
    prompts: Vec<Named<Prepared>>,
    mut finished: impl FnMut(usize),
    mut answered: impl FnMut(usize, Delta) -> Result<()>,
) -> Result<()> {
    let answer = async |(index, Named { name, prompt }): (usize, Named<Prepared>)| {
        let answer = async { engine.submit_when_free(prompt).await?.collect().await };
        answer.await.map(|mut answers| (index, answers.remove(0))).context(name)
    };
    let mut answers = stream::iter(prompts).enumerate().map(answer).buffer_unordered(engine.capacity());
    let (mut early, mut next) = (BTreeMap::new(), 0);
    while let Some(answer) = answers.next().await {
        early.extend([answer?]);
        finished(next + early.len());
        while let Some(answer) = early.remove(&next) {
            answered(next, answer)?;
            next += 1;
        }
    }
    Ok(())
}
