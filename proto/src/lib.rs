//! The router-worker protocol, generated from `worker.proto` and `host.proto`. It is internal and may change freely.

tonic::include_proto!("pypto.worker");

/// The protocol's own text, by which two builds can tell whether they speak the same protocol.
pub const DEFINITION: &str = concat!(include_str!("../worker.proto"), include_str!("../host.proto"));

impl From<claim_event::Event> for ClaimEvent {
    fn from(event: claim_event::Event) -> Self {
        Self { event: Some(event) }
    }
}

/// The receive limit of both ends. A step that admits many long prompts passes gRPC's usual 4 MiB.
pub const MAX_MESSAGE_BYTES: usize = 1 << 30;

impl Npu {
    /// Describes those of the settings that can change a token.
    pub fn numerics(&self) -> String {
        match &self.backend {
            Some(npu::Backend::Operators(operators)) => {
                format!("{} {:?}", operators.weight_layout, operators.unfused)
            }
            Some(npu::Backend::Programs(programs)) => programs.bundle.clone(),
            None => String::new(),
        }
    }
}

impl Sampling {
    /// Returns the settings that always choose the most likely token, with nothing added or reported.
    pub fn greedy() -> Self {
        Self { top_p: 1.0, repetition_penalty: 1.0, ..Self::default() }
    }
}

/// The metadata key under which a failed step or load names the rank, within its group, that the others waited for.
pub const ABSENT_RANK: &str = "absent-rank";
