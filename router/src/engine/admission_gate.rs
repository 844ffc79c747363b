//! Admission control: lets requests into the engine while there is room, and keeps them out while the server sleeps.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::RequestError;
use crate::monitoring::health::ASLEEP;

/// One permit in this many is not given to calls with several prompts or choices, unless the queue is empty.
const KEPT_FOR_SINGLE_REQUESTS: usize = 128;
const NEVER_CLOSED: &str = "nothing closes the semaphore";

#[derive(Clone)]
pub struct AdmissionGate {
    /// A permit for each request that is running or waiting.
    permits: Arc<Semaphore>,
    capacity: usize,
    is_closed: Arc<AtomicBool>,
}

impl AdmissionGate {
    pub(super) fn new(capacity: usize) -> Self {
        Self { permits: Arc::new(Semaphore::new(capacity)), capacity, is_closed: Arc::default() }
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(super) fn check_room(&self) -> Result<(), RequestError> {
        if self.permits.available_permits() > 0 { Ok(()) } else { Err(self.refusal()) }
    }

    pub(super) fn enter(&self, requests: usize) -> Result<OwnedSemaphorePermit, RequestError> {
        let free = self.permits.available_permits();
        if requests > 1 && free < self.capacity && free < requests + self.capacity / KEPT_FOR_SINGLE_REQUESTS
        {
            return Err(self.refusal());
        }
        Arc::clone(&self.permits).try_acquire_many_owned(requests as u32).map_err(|_| self.refusal())
    }

    pub(super) async fn enter_when_free(&self) -> OwnedSemaphorePermit {
        Arc::clone(&self.permits).acquire_owned().await.expect(NEVER_CLOSED)
    }

    /// Takes the free permits at once and the others as their requests end, and so returns when no request is open.
    pub async fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
        self.permits.acquire_many(self.capacity as u32).await.expect(NEVER_CLOSED).forget();
    }

    /// Lets requests in again. [`Self::close`] must have returned before.
    pub fn open(&self) {
        self.permits.add_permits(self.capacity);
        self.is_closed.store(false, Ordering::SeqCst);
    }

    fn refusal(&self) -> RequestError {
        if self.is_closed.load(Ordering::SeqCst) {
            RequestError::Unavailable(ASLEEP.into())
        } else {
            RequestError::Overloaded
        }
    }
}
