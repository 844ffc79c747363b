//! Where the ranks of a group wait for each other while they start. The router carries HCCL's root info
//! this way, since the ranks have no connection of their own until they all hold it.

use std::sync::OnceLock;

use tokio::sync::Barrier;

pub struct Meeting {
    everyone: Barrier,
    invitation: OnceLock<Vec<u8>>,
}

impl Meeting {
    pub fn of(ranks: usize) -> Self {
        Self { everyone: Barrier::new(ranks), invitation: OnceLock::new() }
    }

    /// Returns once all ranks have come, with the invitation if one has brought it.
    pub async fn attend(&self, brought: Vec<u8>) -> Vec<u8> {
        if !brought.is_empty() {
            self.invitation.get_or_init(|| brought);
        }
        self.everyone.wait().await;
        self.invitation.get().cloned().unwrap_or_default()
    }
}
