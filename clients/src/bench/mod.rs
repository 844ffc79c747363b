//! `pypto-serving bench`: a load generator that measures throughput, TTFT, ITL, TPOT and end-to-end latency.
//!
//! A *run* sends some requests under one [`Load`], and a *sweep* is several runs.
//!
//! ```text
//! prompts → load → endpoint → output → metrics → report → table, JSON or chart
//! ```

mod chart;
mod endpoint;
mod load;
mod metrics;
mod output;
mod prompts;
mod report;
mod settings;
mod table;

use std::sync::Arc;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rand::SeedableRng;
use rand::rngs::StdRng;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

use self::endpoint::Endpoint;
pub use self::load::Load;
use self::metrics::MetricsCollector;
use self::prompts::Prompts;
pub use self::report::Report;
pub use self::settings::BenchSettings;

/// The load generator takes few threads, because the server may be on the same cores.
const MAX_THREADS: usize = 4;

/// Takes a run's name, and returns the callback that is told how many of its requests have ended, and their total.
///
/// A generic parameter here would compile the whole load generator in the caller's crate, which is not optimized.
pub type StartProgress = dyn Fn(String) -> Box<dyn FnMut(u64, u64)>;

/// Makes one run for each of `loads`. A signal cuts the sweep short, and the report then has the requests that had ended.
pub fn run(settings: &BenchSettings, loads: &[Load], start_progress: &StartProgress) -> Result<Report> {
    // Each request in flight takes a file descriptor.
    if let Ok((_, hard_limit)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit);
    }
    let runtime = new_runtime()?;
    let report = runtime.block_on(sweep(settings, loads, start_progress));
    runtime.shutdown_background();
    report
}

fn new_runtime() -> std::io::Result<Runtime> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = cores.div_ceil(2).min(MAX_THREADS);
    let mut builder = match threads {
        1 => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    builder.worker_threads(threads).enable_all().build()
}

async fn sweep(settings: &BenchSettings, loads: &[Load], start_progress: &StartProgress) -> Result<Report> {
    // Without a seed no prompt comes twice, so one benchmark cannot hit what another left in the prefix cache.
    let mut random = StdRng::seed_from_u64(settings.seed.unwrap_or_else(rand::random));
    let endpoint = Arc::new(Endpoint::connect(settings).await?);
    let prompts = Prompts::calibrate(&endpoint, settings, &mut random).await.context("the warm-up failed")?;

    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut report = Report::new(settings, &endpoint);
    for &load in loads {
        let prompts = prompts.for_a_run(&mut random);
        let mut metrics = MetricsCollector::start();
        let progress = start_progress(load.to_string());
        report.interrupted = tokio::select! {
            () = load.apply(&endpoint, prompts, &mut random, &mut metrics, progress) => false,
            _ = interrupt.recv() => true,
            _ = terminate.recv() => true,
        };
        let run = metrics.finish(load.concurrency, load.rate);
        // In a sweep, a run that was stopped before any response would look like a collapse.
        if run.requests > 0 || report.runs.is_empty() {
            report.runs.push(run);
        }
        if report.interrupted {
            break;
        }
    }
    Ok(report)
}
