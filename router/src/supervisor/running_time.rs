//! Timers that stand still while the router does, as under SIGSTOP or in a frozen container. The ranks are usually
//! paused with it, and must not be blamed for that time.
//!
//! A process cannot see its own pause, except as a long gap between two looks at the clock. So a wait is cut into
//! slices, and a gap counts for two slices at most.

use std::time::Duration;

use tokio::time::Instant;

const SLICE: Duration = Duration::from_millis(50);

/// A stopwatch that leaves out the router's pauses. It keeps time only while somebody waits in [`Self::reach`].
pub struct RunningTime {
    counted: Duration,
    read_at: Instant,
}

impl RunningTime {
    pub fn start() -> Self {
        Self { counted: Duration::ZERO, read_at: Instant::now() }
    }

    pub fn read(&mut self) -> Duration {
        let now = Instant::now();
        self.counted += (now - self.read_at).min(2 * SLICE);
        self.read_at = now;
        self.counted
    }

    /// Waits until the stopwatch reads `goal`. The wait may be cancelled and taken up again.
    pub async fn reach(&mut self, goal: Duration) {
        while self.read() < goal {
            tokio::time::sleep(SLICE.min(goal - self.counted)).await;
        }
    }
}

/// Returns the result of `work`, unless that takes longer than `limit`.
pub async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    let mut stopwatch = RunningTime::start();
    tokio::select! {
        biased;
        result = work => Some(result),
        () = stopwatch.reach(limit) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_pause_does_not_count_and_waiting_does() {
        let limit = Duration::from_secs(10);
        let mut stopwatch = RunningTime::start();
        tokio::time::advance(100 * limit).await;
        let resumed = Instant::now();
        stopwatch.reach(limit).await;
        assert!((limit - 2 * SLICE..=limit).contains(&resumed.elapsed()));
    }
}
