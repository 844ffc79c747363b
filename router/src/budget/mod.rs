//! The router's one budget of memory for its clients: connections, bodies, parsed trees, tokenizing, queued
//! prompts and unread answers. Each is charged before it is allocated, by an estimate that errs on the high side.
//!
//! The more an [`Account`] holds, the sooner it is refused, so there is always room for a small request.

pub mod allocator;
mod estimate;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::OwnedSemaphorePermit;

pub use self::estimate::{TREE_COPIES, parsing_bytes, tree_bytes};
use crate::error::RequestError;

/// Pairs of an account's size in bytes and the sixteenths of the budget that an account up to that size may fill.
const CEILINGS: [(usize, usize); 2] = [(128 << 10, 15), (16 << 20, 14)];
/// The sixteenths of the budget that any larger account may fill.
const LOWEST_CEILING: usize = 12;
/// An answer that has begun may use all of the budget, up to this size. So newcomers are refused before work is lost.
const FAVOURED_ANSWER_BYTES: usize = 4 << 20;

pub struct Budget {
    capacity: AtomicUsize,
    used: AtomicUsize,
    /// The bytes that have been released since the allocator was last asked to return memory.
    released: AtomicUsize,
}

/// The memory that one API call holds. The default account is for offline work, and is never refused.
#[derive(Clone, Default)]
pub struct Account(Option<Arc<Ledger>>);

struct Ledger {
    budget: Arc<Budget>,
    is_for_an_answer: bool,
    held: AtomicUsize,
    has_lost_its_client: AtomicBool,
    permit: Mutex<Option<OwnedSemaphorePermit>>,
}

/// Bytes that are charged to an account until this is dropped.
#[derive(Default)]
#[must_use]
pub struct Reservation {
    account: Account,
    bytes: usize,
}

impl Budget {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity: capacity.into(), used: 0.into(), released: 0.into() })
    }

    pub fn account(self: &Arc<Self>) -> Account {
        self.open_account(false)
    }

    /// Opens the account for an answer, which may use more of the budget than a request may.
    pub fn answer_account(self: &Arc<Self>) -> Account {
        self.open_account(true)
    }

    fn open_account(self: &Arc<Self>, is_for_an_answer: bool) -> Account {
        Account(Some(Arc::new(Ledger {
            budget: Arc::clone(self),
            is_for_an_answer,
            held: AtomicUsize::new(0),
            has_lost_its_client: AtomicBool::new(false),
            permit: Mutex::new(None),
        })))
    }

    pub fn capacity(&self) -> usize {
        self.capacity.load(Relaxed)
    }

    pub fn raise_to(&self, capacity: usize) {
        self.capacity.fetch_max(capacity, Relaxed);
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// Returns whether over half of the budget is in use. Clients that keep memory and make no progress are then
    /// dropped.
    pub fn is_tight(&self) -> bool {
        self.used() > self.capacity() / 2
    }

    fn ceiling(&self, held: usize, is_for_an_answer: bool) -> usize {
        let sixteenths = match CEILINGS.iter().find(|&&(most, _)| held <= most) {
            _ if is_for_an_answer && held <= FAVOURED_ANSWER_BYTES => 16,
            Some(&(_, sixteenths)) => sixteenths,
            None => LOWEST_CEILING,
        };
        self.capacity() / 16 * sixteenths
    }
}

impl Account {
    /// Charges `bytes` until the reservation is dropped. The charge also fails if the client has gone, so each costly
    /// stage of a request begins with one.
    pub fn reserve(&self, bytes: usize) -> Result<Reservation, RequestError> {
        self.charge(bytes)?;
        Ok(Reservation { account: self.clone(), bytes })
    }

    /// Charges `bytes` for as long as the account lives.
    pub fn charge(&self, bytes: usize) -> Result<(), RequestError> {
        self.check_client()?;
        let Some(Ledger { budget, is_for_an_answer, held, .. }) = self.0.as_deref() else { return Ok(()) };
        let needed = held.load(Relaxed).saturating_add(bytes);
        let ceiling = budget.ceiling(needed, *is_for_an_answer);
        if needed > ceiling {
            return Err(RequestError::TooLarge {
                needed_mib: needed.div_ceil(1 << 20),
                limit_mib: ceiling >> 20,
            });
        }
        let fits = |used: usize| Some(used + bytes).filter(|&used| used <= ceiling || bytes == 0);
        budget.used.fetch_update(Relaxed, Relaxed, fits).map_err(|_| RequestError::OutOfMemory)?;
        held.fetch_add(bytes, Relaxed);
        Ok(())
    }

    pub fn is_offline(&self) -> bool {
        self.0.is_none()
    }

    pub fn check_client(&self) -> Result<(), RequestError> {
        if self.0.as_ref().is_some_and(|ledger| ledger.has_lost_its_client.load(Relaxed)) {
            Err(RequestError::Failed("the client has gone".into()))
        } else {
            Ok(())
        }
    }

    pub fn lose_client(&self) {
        if let Some(ledger) = &self.0 {
            ledger.has_lost_its_client.store(true, Relaxed);
        }
    }

    /// Keeps the `permit` that lets the call work on a blocking thread.
    pub fn hold_permit(&self, permit: OwnedSemaphorePermit) {
        self.set_permit(Some(permit));
    }

    /// Gives the permit back, because the call has done its work or is about to wait for something else.
    pub fn release_permit(&self) {
        self.set_permit(None);
    }

    fn set_permit(&self, permit: Option<OwnedSemaphorePermit>) {
        if let Some(ledger) = &self.0 {
            *ledger.permit.lock().unwrap_or_else(PoisonError::into_inner) = permit;
        }
    }
}

impl Reservation {
    /// Grows the reservation to at least `bytes`.
    pub fn grow_to(&mut self, bytes: usize) -> Result<(), RequestError> {
        self.account.charge(bytes.saturating_sub(self.bytes))?;
        self.bytes = self.bytes.max(bytes);
        Ok(())
    }
}

impl Ledger {
    fn release(&self, bytes: usize) {
        self.held.fetch_sub(bytes, Relaxed);
        self.budget.used.fetch_sub(bytes, Relaxed);
        self.budget.released.fetch_add(bytes, Relaxed);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(ledger) = &self.account.0 {
            ledger.release(self.bytes);
        }
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        self.release(self.held.load(Relaxed));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn large_accounts_leave_room_for_small_ones_and_everything_comes_back() {
        let budget = Budget::new(80 * MIB);
        assert!(matches!(budget.account().charge(61 * MIB), Err(RequestError::TooLarge { .. })));
        let large = budget.account();
        large.charge(60 * MIB).unwrap();
        assert!(matches!(budget.account().charge(17 * MIB), Err(RequestError::OutOfMemory)));
        let medium = budget.account().reserve(10 * MIB).unwrap();
        assert!(budget.account().charge(2 * MIB).is_err() && budget.account().charge(MIB / 8).is_ok());
        assert!(budget.answer_account().charge(2 * MIB).is_ok());
        drop((large, medium));
        assert_eq!(budget.used(), 0);
    }
}
