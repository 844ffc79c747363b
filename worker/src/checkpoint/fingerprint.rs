//! Numbers that tell checkpoints apart.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use pypto_kernels::Storage;
use twox_hash::XxHash3_64;

use super::Checkpoint;

/// Each tensor costs a seek, so a checkpoint with many more than this is sampled.
const SAMPLED_TENSORS: usize = 1024;
const SAMPLE_BYTES: usize = 64;

impl Checkpoint {
    /// Hashes `config`, the tensors' names and sizes, and their first bytes. Call it before taking any.
    /// A conversion stores the hash, so it has to stay the same from one release to the next.
    pub fn fingerprint(&self, config: &str, advancing: impl Fn()) -> Result<u64> {
        let mut hasher = blake3::Hasher::new();
        hasher.update(config.as_bytes());
        // An odd step meets both weights and scales, which alternate.
        let step = (self.tensors.len() / SAMPLED_TENSORS) | 1;
        for (index, (name, stored)) in self.tensors.iter().enumerate() {
            hasher.update(name.as_bytes()).update(&(stored.bytes() as u64).to_le_bytes());
            if index % step == 0 {
                let sample = &mut [0; SAMPLE_BYTES][..stored.bytes().min(SAMPLE_BYTES)];
                stored.read(0, sample)?;
                hasher.update(sample);
                advancing();
            }
        }
        Ok(u64::from_le_bytes(*hasher.finalize().as_bytes().first_chunk().expect("a hash has 32 bytes")))
    }

    /// The digest goes on growing as the tensors that were taken are read.
    pub fn digest(&self) -> Digest {
        self.digest.clone()
    }
}

/// A hash of every byte that has been read from a checkpoint, taken as it is read.
///
/// So it needs no second pass over the files, and describes the weights that were loaded even if the files change
/// meanwhile. It is a sum over the reads, which makes it the same in whatever order threads make them.
#[derive(Clone, Default)]
pub struct Digest(Arc<AtomicU64>);

impl Digest {
    /// `place` tells these bytes from equal ones elsewhere.
    pub(super) fn add(&self, place: u64, bytes: &[u8]) {
        self.0.fetch_add(XxHash3_64::oneshot_with_seed(place, bytes), Ordering::Relaxed);
    }

    pub fn value(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}
