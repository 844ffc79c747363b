//! Worker processes: starting them, watching them, and starting them again.
//!
//! A *replica* is a group of ranks that holds one copy of the model. Its ranks step and fail together.

mod group;
mod memory;
mod output;
mod placement;
mod rank;
mod replica;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use pypto_common::OrRefuse;
use pypto_common::log::{Log, LogSettings};

use self::placement::Machine;
pub use self::replica::Replica;
use self::replica::Seat;
use crate::health::Board;

#[derive(Clone, Debug)]
pub struct RankSettings {
    pub replicas: usize,
    pub ranks_per_replica: usize,
    /// Each rank of a replica is a lane, with requests of its own.
    pub lanes: bool,
    /// For all ranks together. By default, one for each core.
    pub threads: Option<usize>,
    /// How long a rank may go without progress while it starts.
    pub init_timeout: Duration,
    /// How long a step may take, and how long an idle rank may stay silent.
    pub step_timeout: Duration,
    pub logs: LogSettings,
}

impl RankSettings {
    pub fn ranks(&self) -> usize {
        self.replicas * self.ranks_per_replica
    }

    /// How many queues requests are routed among.
    pub fn engines(&self) -> usize {
        if self.lanes { self.ranks() } else { self.replicas }
    }

    /// Shares out the machine and opens the logs. No process is started yet.
    pub fn replicas(&self, board: &Board) -> Result<Vec<Replica>> {
        if let Some(threads) = self.threads.filter(|&threads| threads < self.ranks()) {
            tracing::warn!(
                "--threads {threads} is fewer than the {} ranks, each of which needs one",
                self.ranks()
            );
        }
        let seat = |(number, placement)| {
            let log = Log::open(format!("rank-{number}"), &self.logs).or_refuse()?;
            Ok(Seat { number, placement, log: Arc::new(log) })
        };
        let placements = Machine::this().place(self.ranks(), self.threads);
        let seats = placements.into_iter().enumerate().map(seat).collect::<Result<Vec<_>>>()?;
        let groups = seats.chunks(self.ranks_per_replica).enumerate();
        Ok(groups
            .map(|(index, seats)| Replica::new(index, seats.to_vec(), self.clone(), board.clone()))
            .collect())
    }
}
