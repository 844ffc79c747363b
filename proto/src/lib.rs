//! The router-worker protocol, generated from `worker.proto`. It is internal and may change freely.

tonic::include_proto!("pypto.worker");

/// The receive limit of both ends. A step that admits many long prompts passes gRPC's usual 4 MiB.
pub const MAX_MESSAGE_BYTES: usize = 1 << 30;

impl Sampling {
    /// Always the most likely token, with nothing added or reported.
    pub fn greedy() -> Self {
        Self { top_p: 1.0, repetition_penalty: 1.0, ..Self::default() }
    }
}

/// The metadata key of a failed step that names the rank, within its group, that the others waited for.
pub const ABSENT_RANK: &str = "absent-rank";
