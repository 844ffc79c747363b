//! Times a replica's steps, to tell when it has stopped advancing and when it has hung.

use std::time::Duration;

use super::running_time::Stopwatch;

/// A step is overdue after this long, or after twice the replica's longest step if that is more.
const LEAST_OVERDUE: Duration = Duration::from_secs(2);

pub struct StepTimer {
    limit: Duration,
    in_flight: usize,
    /// It times the oldest step in flight.
    stopwatch: Stopwatch,
    longest: Duration,
    is_overdue: bool,
}

pub enum Alarm {
    Overdue,
    Hung,
}

impl StepTimer {
    pub fn new(limit: Duration) -> Self {
        Self {
            limit,
            in_flight: 0,
            stopwatch: Stopwatch::start(),
            longest: Duration::ZERO,
            is_overdue: false,
        }
    }

    pub fn is_overdue(&self) -> bool {
        self.is_overdue
    }

    pub fn step_sent(&mut self) {
        if self.in_flight == 0 {
            self.stopwatch = Stopwatch::start();
        }
        self.in_flight += 1;
    }

    pub fn step_answered(&mut self) {
        self.longest = self.longest.max(self.stopwatch.read());
        (self.in_flight, self.stopwatch, self.is_overdue) = (self.in_flight - 1, Stopwatch::start(), false);
    }

    /// Each alarm comes once for a step. The wait may be cancelled.
    pub async fn alarm(&mut self) -> Alarm {
        if self.in_flight == 0 {
            return std::future::pending().await;
        }
        let overdue_after = LEAST_OVERDUE.max(2 * self.longest);
        if !self.is_overdue && overdue_after < self.limit {
            self.stopwatch.reach(overdue_after).await;
            self.is_overdue = true;
            return Alarm::Overdue;
        }
        self.stopwatch.reach(self.limit).await;
        Alarm::Hung
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, timeout};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_step_is_overdue_at_twice_the_longest_and_hung_at_the_limit() {
        let (second, mut timer) = (Duration::from_secs(1), StepTimer::new(Duration::from_secs(30)));
        (0..2).for_each(|_| timer.step_sent());
        assert!(matches!(timer.alarm().await, Alarm::Overdue) && timer.is_overdue());
        assert!(timeout(3 * second, timer.alarm()).await.is_err());
        timer.step_answered();
        assert!(!timer.is_overdue());

        let began = Instant::now();
        assert!(matches!(timer.alarm().await, Alarm::Overdue));
        assert_eq!(began.elapsed().as_secs(), 10);
        assert!(matches!(timer.alarm().await, Alarm::Hung));
        assert_eq!(began.elapsed().as_secs(), 30);
    }
}
