//! The state of the server and its ranks. HTTP probes, gRPC probes and systemd all read this one value.

use pypto_proto::Progress;
use serde::Serialize;
use tokio::sync::watch;

pub type Board = watch::Sender<Health>;

pub const ASLEEP: &str = "the server is asleep; POST /wake_up wakes it";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wakefulness {
    Awake,
    /// Open requests are finishing, or the memory is being freed.
    Falling,
    /// Wholly or in part.
    Asleep,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    Loading,
    /// Requests are accepted, even while no replica is up.
    Open,
    Stopping,
    Failed(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RankState {
    Loading,
    /// All ranks of a replica serve, or none.
    Serving,
    Restarting,
    Sleeping,
    Stopped,
}

#[derive(Clone, Debug, Serialize)]
pub struct RankHealth {
    pub rank: usize,
    pub pid: Option<u32>,
    pub device: String,
    /// Of a rank on another host, where `pid` and `device` are too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
    pub state: RankState,
    pub restarts: u32,
    #[serde(skip)]
    pub loaded: Progress,
}

#[derive(Debug)]
pub struct Health {
    pub phase: Phase,
    pub wakefulness: Wakefulness,
    pub ranks: Vec<RankHealth>,
}

impl Health {
    pub fn board(devices: Vec<String>) -> Board {
        let rank = |(rank, device)| RankHealth {
            rank,
            pid: None,
            device,
            address: None,
            state: RankState::Loading,
            restarts: 0,
            loaded: Progress::default(),
        };
        Board::new(Self {
            phase: Phase::Loading,
            wakefulness: Wakefulness::Awake,
            ranks: devices.into_iter().enumerate().map(rank).collect(),
        })
    }

    /// Why new requests are turned away, if they are.
    pub fn accepting(&self) -> Result<(), String> {
        match &self.phase {
            Phase::Open => Ok(()),
            Phase::Loading => Err("the model is loading".into()),
            Phase::Stopping => Err("the server is stopping".into()),
            Phase::Failed(cause) => Err(cause.clone()),
        }
    }

    /// Why inference cannot run now, if it cannot.
    pub fn ready(&self) -> Result<(), String> {
        self.accepting()?;
        if self.wakefulness != Wakefulness::Awake {
            return Err(ASLEEP.into());
        }
        if self.serving_ranks() > 0 { Ok(()) } else { Err("the ranks are restarting".into()) }
    }

    pub fn serving_ranks(&self) -> usize {
        self.ranks.iter().filter(|rank| rank.state == RankState::Serving).count()
    }

    /// Bytes of weights loaded and to load, once every rank knows its share.
    pub fn loaded(&self) -> Option<(u64, u64)> {
        self.ranks.iter().try_fold((0, 0), |(done, total), RankHealth { loaded, .. }| {
            (loaded.total_bytes > 0).then_some((done + loaded.done_bytes, total + loaded.total_bytes))
        })
    }
}
