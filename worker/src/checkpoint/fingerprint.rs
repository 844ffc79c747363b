//! Numbers that tell checkpoints apart.

use anyhow::Result;
use pypto_kernels::{Share, Storage};

use super::Checkpoint;

/// Each is a seek, so a checkpoint with many more is sampled.
const SAMPLED_TENSORS: usize = 1024;
const SAMPLE_BYTES: usize = 64;
const READ_BYTES: usize = 1 << 20;

impl Checkpoint {
    /// Of `config`, the tensors' names and sizes, and their first bytes. Call it before taking any.
    /// A conversion stores it, so it has to stay the same from one release to the next.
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
        Ok(number(&hasher))
    }

    /// Of one share of every tensor's bytes, so that a host's ranks read all of them once between them.
    pub fn digest(&self, share: Share, advancing: impl Fn()) -> Result<u64> {
        let (mut hasher, mut buffer) = (blake3::Hasher::new(), vec![0; READ_BYTES]);
        for stored in self.tensors.values() {
            let own = share.of(stored.bytes());
            for start in own.clone().step_by(READ_BYTES) {
                let bytes = &mut buffer[..READ_BYTES.min(own.end - start)];
                stored.read(start, bytes)?;
                hasher.update(bytes);
            }
            advancing();
        }
        Ok(number(&hasher))
    }
}

fn number(hasher: &blake3::Hasher) -> u64 {
    u64::from_le_bytes(*hasher.finalize().as_bytes().first_chunk().expect("a hash has 32 bytes"))
}
