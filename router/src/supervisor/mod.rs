//! Worker processes: starting them, watching them, and starting them again.
//!
//! A *replica* is a group of ranks that holds one copy of the model. Its ranks step and fail together.

mod cann_log;
mod group;
mod meeting;
mod memory;
mod output;
mod placement;
mod rank;
mod replica;
mod sleep;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use pypto_common::log::{Log, LogSettings};
use pypto_proto::{Group, LoadRequest, Placement};

use self::placement::Machine;
use self::rank::SHARED_MEMORY_PATH;
pub use self::replica::Replica;
use self::replica::Seat;
pub use self::sleep::{Order, Orders};
use crate::health::Board;

#[derive(Clone, Debug)]
pub struct RankSettings {
    pub replicas: usize,
    pub ranks_per_replica: usize,
    /// Each rank of a replica is a lane, with requests of its own.
    pub lanes: bool,
    /// Each rank's card, or none on the CPU.
    pub cards: Vec<u32>,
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

    /// Each rank's, as `/health/ranks` names it.
    pub fn devices(&self) -> Vec<String> {
        let name = |rank| self.cards.get(rank).map_or("cpu".into(), |card| format!("npu:{card}"));
        (0..self.ranks()).map(name).collect()
    }

    /// What each rank would be asked to load, given what is the same for all.
    pub fn requests(&self, common: &LoadRequest) -> Vec<LoadRequest> {
        self.placements()
            .into_iter()
            .enumerate()
            .map(|(number, placement)| self.request(common, number, placement))
            .collect()
    }

    fn request(&self, common: &LoadRequest, number: usize, placement: Placement) -> LoadRequest {
        let (ranks, lanes, shared_memory) =
            (self.ranks_per_replica as u32, self.lanes, SHARED_MEMORY_PATH.into());
        let group = (ranks > 1).then_some(Group { rank: number as u32 % ranks, ranks, lanes, shared_memory });
        LoadRequest { placement: Some(placement), group, ..common.clone() }
    }

    fn placements(&self) -> Vec<Placement> {
        let machine = if self.cards.is_empty() { Machine::this() } else { Machine::this().without_nodes() };
        let mut placements = machine.place(self.ranks(), self.threads);
        placements.iter_mut().zip(&self.cards).for_each(|(placement, &card)| placement.card = Some(card));
        placements
    }

    /// Shares out the machine and opens the logs. No process is started yet.
    pub fn replicas(&self, board: &Board) -> Result<Vec<Replica>> {
        if let Some(threads) = self.threads.filter(|&threads| threads < self.ranks()) {
            tracing::warn!(
                "--threads {threads} is fewer than the {} ranks, each of which needs one",
                self.ranks()
            );
        }
        let seat = |(number, placement): (usize, Placement)| {
            let log = Log::open(format!("rank-{number}"), &self.logs);
            let cann_log = placement.card.and_then(|_| cann_log::folder(number, &self.logs));
            Seat { number, placement, log: Arc::new(log), cann_log }
        };
        let seats: Vec<_> = self.placements().into_iter().enumerate().map(seat).collect();
        let groups = seats.chunks(self.ranks_per_replica).enumerate();
        Ok(groups
            .map(|(index, seats)| Replica::new(index, seats.to_vec(), self.clone(), board.clone()))
            .collect())
    }
}
