//! Which failures are tried again, and how soon.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Error, Result};

use super::environment;
use super::error::HubError;

/// The pauses double from the first, and so add up to about eight seconds.
const RETRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// If the hub asks for a longer pause, waiting is left to whoever restarts the server.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// How long and how often a request to the hub is tried.
#[derive(Clone, Copy)]
pub enum RetryPolicy {
    /// A cached copy can be served instead, so there is one short try.
    Brief,
    /// The id may be a mistyped folder on a host with no network, so a hub that is out of reach gets one try.
    FirstContact,
    /// The download is under way, so every transient failure is retried.
    Full,
}

impl RetryPolicy {
    /// Runs `request` with a timeout, until it succeeds or is not worth another try.
    pub fn retry<T>(self, what: &str, request: impl Fn(Duration) -> Result<T>) -> Result<T> {
        let timeout = match self {
            Self::Brief => environment::answer_timeout().min(environment::ANSWER_TIMEOUT),
            Self::FirstContact => environment::answer_timeout(),
            Self::Full => environment::stall_timeout(),
        };
        let mut backoff = Backoff::default();
        loop {
            let error = match request(timeout) {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            match (self, error.downcast_ref()) {
                (Self::Brief, _) | (Self::FirstContact, Some(HubError::Unreachable(_))) => return Err(error),
                _ => backoff.pause(what, error)?,
            }
        }
    }
}

pub fn is_transient(error: &Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(HubError::Unreachable(_) | HubError::Unavailable { .. } | HubError::Transfer(_))
    )
}

#[derive(Default)]
pub struct Backoff {
    retries: u32,
}

impl Backoff {
    /// Waits until the next try is due, or returns `error` if there is to be none.
    pub fn pause(&mut self, what: &str, error: Error) -> Result<()> {
        let pause = match error.downcast_ref() {
            Some(&HubError::Unavailable { retry_after: Some(pause), .. }) => pause,
            _ => FIRST_PAUSE * 2u32.pow(self.retries),
        };
        if !is_transient(&error) || self.retries == RETRIES || pause > LONGEST_PAUSE {
            return Err(error);
        }
        self.retries += 1;
        tracing::warn!("Asking for {what} again in {pause:?}: {error:#}");
        sleep(pause);
        Ok(())
    }
}
