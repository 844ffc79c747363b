//! Start-up, shared by the server and offline generation: find the model, read its text side while
//! a worker loads its weights, and join the two into a [`Service`].

#[cfg(feature = "hub")]
mod hub;
mod signals;
mod source;
mod text_files;
mod worker;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use pypto_common::OrRefuse;
use pypto_proto::LoadRequest;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

pub use self::signals::Signals;
pub use self::source::Source;
use self::text_files::TextFiles;
use self::worker::Worker;
use crate::engine::{Engine, EngineSettings, stopping};
use crate::error::RequestError;
use crate::metrics::Metrics;
use crate::request::{Intake, Options};

/// Rendering and tokenizing run on these. A flood of requests queues for them.
const BLOCKING_THREADS: usize = 8;
const ASYNC_THREADS: usize = 4;

pub struct Settings {
    pub source: Source,
    /// Its `model_dir` is filled in from `source`.
    pub worker: LoadRequest,
    pub engine: EngineSettings,
    pub defaults: Options,
    /// How long a worker may go without progress while it starts.
    pub init_timeout: Duration,
}

/// Whether the checkpoint's generation_config.json gives sampling defaults.
#[derive(Clone, Copy, PartialEq)]
pub enum Sampling {
    FromCheckpoint,
    Greedy,
}

/// A loaded model, as its callers use it.
pub struct Service {
    pub intake: Intake,
    pub engine: Engine,
}

/// The task that owns the worker process and drives the engine.
pub struct Supervisor {
    task: JoinHandle<Result<()>>,
    stop: Option<oneshot::Sender<()>>,
}

impl Supervisor {
    /// Waits until the engine has drained, been stopped or failed. By then every request has been
    /// answered and the worker has gone. It may be cancelled, but not called again once it returns.
    pub async fn ended(&mut self) -> Result<()> {
        (&mut self.task).await?
    }

    /// Aborts open requests, without waiting for the running step.
    pub async fn stop(&mut self) -> Result<()> {
        self.stop.take();
        self.ended().await
    }
}

pub fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(cores.div_ceil(2).min(ASYNC_THREADS))
        .max_blocking_threads(BLOCKING_THREADS)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}

/// Dropping the future kills the worker.
pub async fn launch(
    settings: Settings,
    sampling: Sampling,
    metrics: Arc<Metrics>,
) -> Result<(Arc<Service>, Supervisor)> {
    let dir = settings.source.fetch().await?;
    let model_dir =
        dir.to_str().ok_or_else(|| anyhow!("the path {} is not UTF-8", dir.display())).or_refuse()?.into();
    let mut worker = Worker::spawn(settings.init_timeout).await?;
    let read_text_files = async {
        let began = Instant::now();
        let files = tokio::task::spawn_blocking(move || TextFiles::read(&dir)).await?.or_refuse()?;
        Ok((files, began.elapsed()))
    };
    let load = worker.load(LoadRequest { model_dir, ..settings.worker });
    let (description, (files, took)) = tokio::try_join!(load, read_text_files)?;
    tracing::info!("Read the tokenizer in {:.2} s", took.as_secs_f64());
    if let Err(reason) = &files.template {
        tracing::warn!("Chat requests will be refused: {reason}");
    }
    tracing::info!(
        "Limits: {} tokens in a sequence, {} sequences, {} tokens in a step",
        description.max_sequence_tokens,
        description.max_sequences,
        description.max_step_tokens,
    );

    let tokenizer = Arc::new(files.tokenizer);
    let (engine, mut driver) = Engine::new(settings.engine, &description, Arc::clone(&tokenizer), metrics);
    let intake = Intake {
        tokenizer,
        template: files.template,
        defaults: match sampling {
            Sampling::FromCheckpoint => settings.defaults.or(&files.sampling),
            Sampling::Greedy => settings.defaults,
        },
        // The model cannot produce the others.
        eos_tokens: files.eos_tokens.into_iter().filter(|&token| token < description.vocab_size).collect(),
        worker: description,
    };

    let link = worker.open_steps().await?;
    let (stop, stopped) = oneshot::channel();
    let task = tokio::spawn(async move {
        let outcome = tokio::select! {
            outcome = driver.run(link) => outcome,
            _ = stopped => Ok(()),
        };
        let outcome = match outcome {
            Ok(()) => Ok(()),
            Err(cause) => Err(worker.explain(cause).await),
        };
        driver.fail_all(
            &outcome
                .as_ref()
                .map_or_else(|error| RequestError::Unavailable(format!("{error:#}")), |()| stopping()),
        );
        worker.kill().await;
        outcome
    });
    Ok((Arc::new(Service { intake, engine }), Supervisor { task, stop: Some(stop) }))
}
