//! The seeds of requests that bring none.

use std::sync::atomic::{AtomicU64, Ordering};

pub struct Seeds {
    origin: u64,
    drawn: AtomicU64,
}

impl Seeds {
    /// Starts a series of seeds. The same `origin` gives the same series.
    pub fn new(origin: Option<u64>) -> Self {
        Self { origin: origin.unwrap_or_else(rand::random), drawn: AtomicU64::new(0) }
    }

    pub fn draw(&self) -> u64 {
        self.at(self.drawn.fetch_add(1, Ordering::Relaxed))
    }

    /// Returns the seed at a position in the series, whatever has been drawn.
    pub fn at(&self, position: u64) -> u64 {
        let position = [self.origin, position].map(u64::to_le_bytes);
        let hash = blake3::hash(position.as_flattened());
        u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"))
    }
}
