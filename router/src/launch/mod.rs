//! The life of a loaded model, shared by the server and offline generation: find it, read its text
//! side while the ranks load its weights, run the engine, and at the end stop every rank.

mod generation_config;
#[cfg(feature = "hub")]
mod hub;
mod signals;
mod source;
mod text_files;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow};
use futures_util::future::{join, join_all, try_join_all};
use pypto_common::OrRefuse;
use pypto_grammar::Vocabulary;
use pypto_proto::{Description, LoadRequest};
use tokio::sync::{Barrier, oneshot};
use tokio::task::JoinHandle;

pub use self::signals::Signals;
pub use self::source::{ModelNames, Source};
use self::text_files::TextFiles;
pub use self::text_files::TextSettings;
use crate::chat::{Dialect, Prompter};
use crate::engine::{Engine, EngineSettings};
use crate::error::RequestError;
use crate::health::{Board, Phase, RankState};
use crate::lora::{Adapters, LoraSettings};
use crate::metrics::Metrics;
use crate::progress::{Progress, Unit};
use crate::request::{Intake, Options, Seeds};
use crate::sleep::{Keeper, Sleep};
use crate::structure::GrammarChecks;
use crate::supervisor::{RankSettings, Replica, check_alike};

/// There is one for each turn at reading a body, and for each request that may wait for its grammar.
const BLOCKING_THREADS: usize = 448;
const ASYNC_THREADS: usize = 4;

pub struct Settings {
    pub source: Source,
    /// Says whether a worker could load the model whose config is in a folder, before it is downloaded.
    pub check_config: fn(&Path) -> Result<()>,
    /// What is the same for all ranks, except `model_dir`, which comes from `source`.
    pub worker: LoadRequest,
    pub ranks: RankSettings,
    pub engine: EngineSettings,
    pub defaults: Options,
    /// What the seeds of requests without one are drawn from.
    pub seed: Option<u64>,
    pub text: TextSettings,
    pub lora: LoraSettings,
}

impl Settings {
    /// What is the same for all ranks, for the model in `dir`.
    pub fn request(&self, dir: &Path) -> Result<LoadRequest> {
        let model_dir =
            dir.to_str().ok_or_else(|| anyhow!("the path {} is not UTF-8", dir.display())).or_refuse()?;
        Ok(LoadRequest { model_dir: model_dir.into(), ..self.worker.clone() })
    }
}

/// What decides the sampling settings that neither a request nor a flag gives.
#[derive(Clone, Copy, PartialEq)]
pub enum Fallback {
    Checkpoint,
    /// Answers are also of a bounded length, since no client can hang up.
    Greedy,
}

/// A loaded model, as its callers use it.
pub struct Service {
    /// This is the folder that the model was loaded from.
    pub dir: PathBuf,
    pub intake: Intake,
    pub engine: Engine,
    /// Absent without `--enable-sleep-mode`.
    pub sleep: Option<Sleep>,
}

/// The task that owns the ranks and drives the engine. Its methods may be cancelled.
pub struct Launch {
    task: JoinHandle<Result<()>>,
    service: oneshot::Receiver<Arc<Service>>,
    stop: Option<oneshot::Sender<()>>,
}

impl Launch {
    pub fn begin(settings: Settings, fallback: Fallback, board: Board, metrics: Arc<Metrics>) -> Self {
        let ((loaded, service), (stop, stopped)) = (oneshot::channel(), oneshot::channel());
        let task = tokio::spawn(async move {
            let mut replicas = settings.ranks.replicas(&board)?;
            let outcome = tokio::select! {
                outcome = run(settings, fallback, &mut replicas, &board, metrics, loaded) => outcome,
                _ = stopped => Ok(()),
            };
            if let Err(error) = &outcome {
                board.send_modify(|health| health.phase = Phase::Failed(format!("{error:#}")));
            }
            join_all(replicas.iter_mut().map(|replica| replica.stop(RankState::Stopped))).await;
            outcome
        });
        Self { task, service, stop: Some(stop) }
    }

    /// Waits for the model. `None` means that [`Self::ended`] has the reason why there is none.
    pub async fn loaded(&mut self) -> Option<Arc<Service>> {
        (&mut self.service).await.ok()
    }

    /// Waits until the engine has drained, been stopped or failed. By then every request has been
    /// answered and every rank has gone. Once it has returned, it must not be called again.
    pub async fn ended(&mut self) -> Result<()> {
        (&mut self.task).await?
    }

    /// Aborts the load or the open requests, without waiting for a running step.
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

async fn run(
    settings: Settings,
    fallback: Fallback,
    replicas: &mut [Replica],
    board: &Board,
    metrics: Arc<Metrics>,
    loaded: oneshot::Sender<Arc<Service>>,
) -> Result<()> {
    // A link may be pointed at another model later, and restarts must find this one.
    let dir = settings.source.fetch(settings.check_config).await?.canonicalize()?;
    let request = settings.request(&dir)?;
    let all_started = Barrier::new(replicas.len());
    let starts = try_join_all(replicas.iter_mut().map(|replica| replica.start(&request, &all_started)));
    let (groups, files, ()) =
        tokio::try_join!(starts, read_text_files(dir.clone(), settings.text), show_progress(board))?;
    check_alike(replicas, &groups)?;

    let descriptions: Vec<_> = groups.iter().map(|group| &group.description).collect();
    let shortest = descriptions.iter().min_by_key(|description| description.max_sequence_tokens);
    let mut intake =
        intake(files, settings.defaults, settings.seed, fallback, shortest.expect("there is a replica"));
    if let Some(limits) = intake.worker.adapters.clone() {
        let (lora, names) = (settings.lora, settings.source.names());
        intake.adapters =
            Some(tokio::task::spawn_blocking(|| Adapters::new(lora, names, limits)).await?.or_refuse()?);
    }
    let (engine, mut driver) =
        Engine::new(settings.engine, &descriptions, Arc::clone(&intake.tokenizer), Arc::clone(&metrics));
    let (keeper, sleep, orders) = Keeper::new(replicas.len(), engine.door(), board.clone(), metrics);
    let vocabulary = Arc::clone(&intake.vocabulary);
    let supervisors = replicas.iter_mut().zip(groups).zip(orders).map(|((replica, group), orders)| {
        replica.supervise(group, &request, &vocabulary, engine.reporter(), orders)
    });
    let supervisors = join_all(supervisors);
    let _ = loaded.send(Arc::new(Service {
        dir: dir.clone(),
        intake,
        engine,
        sleep: request.may_sleep.then_some(sleep),
    }));

    let outcome = tokio::select! {
        outcome = driver.run() => outcome,
        _ = join(supervisors, keeper.run()) => unreachable!("they never return"),
    };
    if let Err(error) = &outcome {
        driver.fail_all(&RequestError::Unavailable(format!("{error:#}")));
    }
    outcome
}

/// Whether the tokenizer and the settings beside it can be used.
pub fn check_text_files(dir: &Path, settings: &TextSettings) -> Result<()> {
    TextFiles::read(dir, settings).map(drop)
}

async fn read_text_files(dir: PathBuf, settings: TextSettings) -> Result<TextFiles> {
    let read = move || {
        let (began, files) = (Instant::now(), TextFiles::read(&dir, &settings).or_refuse()?);
        tracing::info!("Read the tokenizer in {:.2} s", began.elapsed().as_secs_f64());
        Ok(files)
    };
    tokio::task::spawn_blocking(read).await?
}

/// Returns when all weights are loaded.
async fn show_progress(board: &Board) -> Result<()> {
    let mut progress = Progress::new("Loading weights", Unit::Bytes);
    let mut show = |(done, total)| {
        progress.set(done, total);
        done == total
    };
    board.subscribe().wait_for(|health| health.loaded().is_some_and(&mut show)).await?;
    Ok(())
}

fn intake(
    files: TextFiles,
    defaults: Options,
    seed: Option<u64>,
    fallback: Fallback,
    worker: &Description,
) -> Intake {
    if let Prompter::Missing(reason) = &files.dialect.prompter {
        tracing::warn!("Chat requests will be refused: {reason}");
    } else if let Err(reason) = &files.dialect.calls {
        tracing::warn!("Requests with tools will be refused: {reason}");
    }
    let (defaults, is_served) = (defaults.or(&files.generation.lengths()), fallback == Fallback::Checkpoint);
    tracing::info!(
        "Limits: {} tokens in a sequence, {} sequences, {} tokens in a step",
        worker.max_sequence_tokens,
        worker.max_sequences,
        worker.max_step_tokens,
    );
    let (tokenizer, vocabulary) = (Arc::new(files.tokenizer), Arc::<Vocabulary>::default());
    let (source, count) = (Arc::clone(&tokenizer), worker.vocab_size);
    vocabulary.provide(move || source.grammar_tokens(count, &Dialect::markup_tokens()));
    Intake {
        tokenizer,
        grammar_checks: GrammarChecks::new(Arc::clone(&vocabulary)),
        vocabulary,
        dialect: files.dialect,
        defaults: if is_served { defaults.or(&files.generation.sampling()) } else { defaults },
        chat_fills_context: is_served,
        rules: files.generation.rules(worker.vocab_size),
        // The model cannot produce the others.
        eos_tokens: files.eos_tokens.into_iter().filter(|&token| token < worker.vocab_size).collect(),
        worker: worker.clone(),
        seeds: Seeds::new(seed),
        adapters: None,
    }
}
