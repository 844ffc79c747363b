//! The async runtime that each command runs on, and the signals that stop a command.

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// There is a blocking thread for each permit to parse a body, and for each request that may wait for its grammar.
const BLOCKING_THREADS: usize = 448;
const ASYNC_THREADS: usize = 4;

/// Runs `work` on a new runtime, and returns without waiting for the blocking threads that are still busy.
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

/// The signals that ask a command to stop.
pub struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    pub fn listen() -> std::io::Result<Self> {
        Ok(Self { interrupt: signal(SignalKind::interrupt())?, terminate: signal(SignalKind::terminate())? })
    }

    /// Waits for a signal, and returns its name.
    pub async fn next(&mut self) -> &'static str {
        tokio::select! {
            _ = self.interrupt.recv() => "SIGINT",
            _ = self.terminate.recv() => "SIGTERM",
        }
    }
}
