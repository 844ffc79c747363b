//! Counts the open installations and cards of all threads, so that CANN is never finalized under one.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{Error, Result};

pub static USAGE: Usage = Usage(AtomicUsize::new(0));

const FINALIZED: usize = usize::MAX;

/// The number of users, or [`FINALIZED`].
pub struct Usage(AtomicUsize);

/// One user's hold on CANN.
pub struct UsageGuard(&'static Usage);

impl Usage {
    pub fn enter(&'static self) -> Result<UsageGuard> {
        match self.0.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |users| users.checked_add(1)) {
            Ok(_) => Ok(UsageGuard(self)),
            Err(_) => {
                Err(Error::Fault("CANN has been finalized, and cannot be used again in this process".into()))
            }
        }
    }
}

impl UsageGuard {
    /// Bars all later users, unless there is another one now.
    pub fn leave_last(self) -> Result<()> {
        if self.0.0.compare_exchange(1, FINALIZED, Ordering::SeqCst, Ordering::SeqCst).is_err() {
            return Err(Error::Fault("CANN cannot be finalized while a card is open".into()));
        }
        std::mem::forget(self);
        Ok(())
    }
}

impl Drop for UsageGuard {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Ordering::SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_user_can_finalize_and_none_can_follow() {
        static USAGE: Usage = Usage(AtomicUsize::new(0));
        let card = USAGE.enter().unwrap();
        assert!(USAGE.enter().unwrap().leave_last().is_err());
        drop(card);
        USAGE.enter().unwrap().leave_last().unwrap();
        assert!(USAGE.enter().is_err());
    }
}
