//! The barrier at which the ranks of a replica wait for each other while they start. It also relays the first
//! rank's root info, since the ranks have no connection of their own until they all hold that.

use std::sync::OnceLock;

use pypto_proto::RootInfo;
use tokio::sync::Barrier;

pub struct Rendezvous {
    barrier: Barrier,
    root_info: OnceLock<RootInfo>,
}

impl Rendezvous {
    pub fn new(ranks: usize) -> Self {
        Self { barrier: Barrier::new(ranks), root_info: OnceLock::new() }
    }

    /// Waits until all ranks have come, and returns the root info if one of them has brought any.
    pub async fn wait(&self, brought: RootInfo) -> RootInfo {
        if !brought.data.is_empty() {
            self.root_info.get_or_init(|| brought);
        }
        self.barrier.wait().await;
        self.root_info.get().cloned().unwrap_or_default()
    }
}
