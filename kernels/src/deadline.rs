//! A deadline that stands still while the process does, as under SIGSTOP or in a frozen container.
//!
//! A process cannot see its own pause, except as a long gap between two looks at the clock. So a wait is cut into
//! slices, and a gap counts for two slices at most.

use std::time::{Duration, Instant};

/// One pause takes at most a tenth of the time. A stretch of computing that is shorter than that counts in full.
const SLICES: u32 = 20;

#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    left: Duration,
    slice: Duration,
    read_at: Instant,
}

impl Deadline {
    /// Makes a deadline that falls at `due` if the process is never paused.
    pub fn at(due: Instant) -> Self {
        let read_at = Instant::now();
        let left = due.saturating_duration_since(read_at);
        Self { left, slice: left / SLICES, read_at }
    }

    pub fn left(&mut self, now: Instant) -> Duration {
        self.left = self.left.saturating_sub((now - self.read_at).min(2 * self.slice));
        self.read_at = now;
        self.left
    }

    /// Returns the longest that a wait may go without calling [`Self::left`].
    pub fn slice(&self) -> Duration {
        self.slice
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_takes_little_of_the_time_and_waiting_takes_all() {
        let mut deadline = Deadline::at(Instant::now() + Duration::from_secs(100));
        let resumed = Instant::now() + Duration::from_secs(3600);
        assert!(deadline.left(resumed) > Duration::from_secs(85));
        let slice = deadline.slice();
        let slices = (1..).find(|&count| deadline.left(resumed + count * slice).is_zero());
        assert!(matches!(slices, Some(18 | 19)), "{slices:?}");
    }
}
