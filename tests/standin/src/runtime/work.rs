//! What streams and graphs hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::faults::{self, Kind};

pub const FOREVER: Duration = Duration::from_secs(1 << 30);

/// Work runs with a timeout on its waits for others. Time spent computing does not count, since the
/// host is far slower than a card. After a `STREAM_TIMEOUT` it is run again, and carries on.
#[derive(Clone)]
pub struct Work {
    pub name: &'static str,
    pub run: Arc<dyn Fn(Duration) -> Result + Send + Sync>,
}

impl Work {
    pub fn new(name: &'static str, run: impl Fn(Duration) -> Result + Send + Sync + 'static) -> Self {
        Self { name, run: Arc::new(run) }
    }

    /// Makes the work of an operator or collective, which faults can be injected into.
    pub fn kernel(name: &'static str, run: impl Fn(Duration) -> Result + Send + Sync + 'static) -> Self {
        let hung = AtomicBool::new(false);
        Self::new(name, move |timeout| {
            if hung.load(Ordering::Relaxed) || faults::inject(Kind::Hang, name).is_err() {
                hung.store(true, Ordering::Relaxed);
                return Err(time_out(timeout, "the kernel hangs"));
            }
            faults::inject(Kind::Die, name)?;
            faults::inject(Kind::Kernel, name)?;
            run(timeout)
        })
    }
}

/// Sleeps through a wait that nothing can end.
pub fn time_out(timeout: Duration, reason: &str) -> crate::error::Failure {
    thread::sleep(timeout);
    failure!(STREAM_TIMEOUT, "timed out: {reason}")
}

/// Waits for something that only another thread of the caller can bring about.
pub fn poll(timeout: Duration, awaited: &str, mut done: impl FnMut() -> Result<bool>) -> Result {
    let deadline = Instant::now() + timeout;
    while !done()? {
        ensure!(Instant::now() < deadline, STREAM_TIMEOUT, "timed out waiting for {awaited}");
        thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

pub fn timeout(timeout_ms: i32) -> Result<Duration> {
    ensure!(timeout_ms == -1 || timeout_ms > 0, RT_PARAM, "the timeout must be positive or -1");
    Ok(u64::try_from(timeout_ms).map_or(FOREVER, Duration::from_millis))
}
