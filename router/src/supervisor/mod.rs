//! Worker processes: starting them, watching them, and starting them again.
//!
//! A *replica* is a group of ranks that holds one copy of the model. Its ranks step and fail together.

mod cann_log;
mod group;
mod life;
mod link;
mod meeting;
mod memory;
mod output;
mod pace;
mod placement;
mod process;
mod rank;
mod remote;
mod replica;
mod running_time;
mod seating;
mod sleep;
mod trial;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use pypto_common::log::{Log, LogSettings};
use pypto_proto::{Group, LoadRequest, Placement};

use self::process::SHARED_MEMORY_PATH;
pub use self::remote::{Address, ListenerSettings, TlsFiles, Workers, listen};
use self::replica::Seat;
pub use self::replica::{Replica, check_alike};
pub use self::sleep::{Order, Orders};
use crate::health::Board;

#[derive(Clone, Debug)]
pub struct RankSettings {
    pub replicas: usize,
    pub ranks_per_replica: usize,
    /// Each rank of a replica is a lane, with requests of its own.
    pub lanes: bool,
    /// Each rank's card, or none on the CPU and with `workers`.
    pub cards: Vec<u32>,
    /// Absent if the ranks are this router's own processes.
    pub workers: Option<Workers>,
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
    pub fn lane_count(&self) -> usize {
        if self.lanes { self.ranks() } else { self.replicas }
    }

    /// Each rank's, as `/health/ranks` names it.
    pub fn devices(&self) -> Vec<String> {
        let name = |rank| match self.workers {
            Some(_) => "unknown".into(),
            None => placement::device_name(self.cards.get(rank).copied()),
        };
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
        let group = (ranks > 1).then(|| Group { rank: number as u32 % ranks, ranks, lanes, shared_memory });
        // Only a listener can say whether it has a card.
        let npu = placement.card.and(common.npu.clone());
        LoadRequest { placement: Some(placement), group, npu, ..common.clone() }
    }

    /// Listeners give their own when they are claimed.
    fn placements(&self) -> Vec<Placement> {
        match self.workers {
            Some(_) => vec![Placement::default(); self.ranks()],
            None => placement::place(self.ranks(), &self.cards, self.threads),
        }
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
            let address = self.workers.as_ref().map(|workers| workers.addresses[number].to_string());
            board.send_modify(|health| health.ranks[number].address.clone_from(&address));
            Seat { number, address, placement, log: Arc::new(log), cann_log }
        };
        let seats: Vec<_> = self.placements().into_iter().enumerate().map(seat).collect();
        let groups = seats.chunks(self.ranks_per_replica).enumerate();
        Ok(groups
            .map(|(index, seats)| Replica::new(index, seats.to_vec(), self.clone(), board.clone()))
            .collect())
    }
}
