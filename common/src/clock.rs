//! The clock that the profiler's traces use.

use std::time::Duration;

use nix::time::ClockId;

/// Returns microseconds on the monotonic clock, which unlike an `Instant` can be compared among a host's processes.
pub fn now_us() -> i64 {
    Duration::from(ClockId::CLOCK_MONOTONIC.now().expect("Linux has this clock")).as_micros() as i64
}
