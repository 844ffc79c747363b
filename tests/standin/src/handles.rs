//! The objects that callers hold. A handle is never reused and points at nothing, so a stale one is an
//! error and not luck.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard};

use crate::error::{Failure, Result};
use crate::runtime::context;

#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Handle(pub usize);

impl Handle {
    pub const NULL: Self = Self(0);

    pub fn fresh() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0x0800_0000_0000);
        Self(NEXT.fetch_add(64, Ordering::Relaxed))
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic aborts at the C boundary")
}

/// The live objects of one kind, each with the card that was current when it was made.
pub struct Table<T> {
    kind: &'static str,
    /// The code for a handle that is not here.
    code: i32,
    entries: Mutex<BTreeMap<Handle, (Option<usize>, T)>>,
}

impl<T: Clone> Table<T> {
    pub const fn new(kind: &'static str, code: i32) -> Self {
        Self { kind, code, entries: Mutex::new(BTreeMap::new()) }
    }

    pub fn add(&self, object: T) -> Handle {
        self.add_at(Handle::fresh(), object)
    }

    pub fn add_at(&self, handle: Handle, object: T) -> Handle {
        lock(&self.entries).insert(handle, (context::thread_card(), object));
        handle
    }

    pub fn get(&self, handle: Handle) -> Result<T> {
        lock(&self.entries).get(&handle).map(|entry| entry.1.clone()).ok_or_else(|| self.unknown(handle))
    }

    pub fn remove(&self, handle: Handle) -> Result<T> {
        lock(&self.entries).remove(&handle).map(|entry| entry.1).ok_or_else(|| self.unknown(handle))
    }

    /// In a table that is keyed by address, this returns the last object that starts at or before `address`.
    pub fn at_or_before(&self, address: usize) -> Option<T> {
        lock(&self.entries).range(..=Handle(address)).next_back().map(|(_, entry)| entry.1.clone())
    }

    fn unknown(&self, handle: Handle) -> Failure {
        let message = format!("{:#x} is not a live {}: never made, or already released", handle.0, self.kind);
        Failure { code: self.code, message }
    }
}

/// A table of any kind.
pub trait Sweep {
    /// Drops the objects of one card, or all, and returns the card and kind of each.
    fn sweep(&self, card: Option<usize>) -> Vec<(Option<usize>, &'static str)>;
}

impl<T> Sweep for Table<T> {
    fn sweep(&self, card: Option<usize>) -> Vec<(Option<usize>, &'static str)> {
        let mut entries = lock(&self.entries);
        let swept = entries.extract_if(.., |_, entry| card.is_none() || entry.0 == card);
        swept.map(|(_, entry)| (entry.0, self.kind)).collect()
    }
}
