//! The ids that an answer gives to itself, its items and its tool calls.

use std::cell::Cell;

/// A series of ids that only the holder of its key can foresee.
pub struct Ids {
    key: [u8; 32],
    made: Cell<u64>,
}

impl Ids {
    /// Starts a series that cannot be guessed, since whoever knows the id of a stored response or item can read it.
    pub fn random() -> Self {
        Self::from_key(rand::random())
    }

    /// Starts the series of `key`. The same key always gives the same series.
    pub fn from_key(key: [u8; 32]) -> Self {
        Self { key, made: Cell::new(0) }
    }

    pub fn fresh(&self, prefix: &str) -> String {
        let position = self.made.replace(self.made.get() + 1);
        format!("{prefix}_{:.24}", blake3::keyed_hash(&self.key, &position.to_le_bytes()).to_hex())
    }
}
