//! One replica's life: start its ranks, run them until a fault, name the cause, and start again.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::{join_all, select_all, try_join_all};
use nix::sys::memfd::{MFdFlags, memfd_create};
use pypto_common::Refusal;
use pypto_common::log::Log;
use pypto_proto::{LoadRequest, Placement};
use tempfile::TempDir;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::RankSettings;
use super::group::{Fault, Group};
use super::rank::{Link, Rank, SHARED_MEMORY_PATH};
use crate::engine::{Report, Reporter};
use crate::health::{Board, RankHealth, RankState};

/// A dying process closes its socket a moment before it has an exit status.
const EXIT_GRACE: Duration = Duration::from_millis(250);
/// The pause before a restart. It doubles for each fault with no finished step since the last.
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A socket's whole path must fit in about 100 bytes.
const MAX_TEMP_DIR_BYTES: usize = 60;

/// What belongs to a rank, whichever process fills it.
#[derive(Clone)]
pub struct Seat {
    pub number: usize,
    pub placement: Placement,
    pub log: Arc<Log>,
}

pub struct Replica {
    index: usize,
    seats: Vec<Seat>,
    settings: RankSettings,
    board: Board,
    /// Any future here may be dropped at any point, and [`Self::stop`] still finds every process.
    ranks: Vec<Rank>,
}

impl Replica {
    pub(super) fn new(index: usize, seats: Vec<Seat>, settings: RankSettings, board: Board) -> Self {
        Self { index, seats, settings, board, ranks: Vec::new() }
    }

    /// Starts, loads and warms up every rank. The first failure stops them all.
    pub async fn start(&mut self, request: &LoadRequest) -> Result<Group> {
        match self.try_start(request).await {
            Ok(group) => {
                self.update(|rank| rank.state = RankState::Serving);
                Ok(group)
            }
            Err(fault) => Err(self.investigate(fault).await),
        }
    }

    /// Runs `group`, and replaces it after each fault. The engine decides when that has to end.
    pub async fn supervise(&mut self, mut group: Group, request: &LoadRequest, engine: Reporter) {
        let (description, mut pause) = (group.description.clone(), FIRST_PAUSE);
        loop {
            let (steps, inbox) = mpsc::unbounded_channel();
            engine.report(self.index, Report::Up(steps));
            let settled = |result| {
                pause = FIRST_PAUSE;
                engine.report(self.index, Report::Settled(result));
            };
            let fault = group.run(inbox, self.settings.step_timeout, settled).await;
            let (began, mut error) = (Instant::now(), self.investigate(fault).await);
            group = loop {
                engine.report(self.index, Report::Down(format!("{error:#}")));
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(2 * pause);
                self.update(|rank| rank.restarts += 1);
                let started = self.start(request).await.and_then(|group| {
                    ensure!(group.description == description, "the checkpoint has changed since start-up");
                    Ok(group)
                });
                match started {
                    Ok(group) => break group,
                    Err(next) => error = next,
                }
                self.stop(RankState::Restarting).await;
            };
            tracing::info!("Replica {} is back after {:.2} s", self.index, began.elapsed().as_secs_f64());
        }
    }

    /// Kills every rank at once. Returns the last lines of each.
    pub async fn stop(&mut self, state: RankState) -> Vec<Vec<String>> {
        self.update(|rank| (rank.state, rank.pid) = (state, None));
        let last_lines = join_all(self.ranks.iter_mut().map(Rank::kill)).await;
        self.ranks.clear();
        last_lines.into_iter().map(Vec::from).collect()
    }

    async fn try_start(&mut self, request: &LoadRequest) -> Result<Group, Fault> {
        let limit = self.settings.init_timeout;
        let folder = self.spawn().context("it cannot be started").map_err(Fault::of(self.ranks.len()))?;
        let dials = self
            .ranks
            .iter_mut()
            .enumerate()
            .map(async |(member, rank)| rank.dial(limit).await.map_err(Fault::of(member)));
        let channels = try_join_all(dials).await?;
        // From here on, a killed server leaves nothing behind.
        drop(folder);

        let (ranks, board) = (self.seats.len() as u32, &self.board);
        let loads = self.seats.iter().zip(channels).enumerate().map(async |(member, (seat, channel))| {
            let group =
                pypto_proto::Group { rank: member as u32, ranks, shared_memory: SHARED_MEMORY_PATH.into() };
            let request = LoadRequest {
                placement: Some(seat.placement.clone()),
                group: (ranks > 1).then_some(group),
                ..request.clone()
            };
            let report = |progress| board.send_modify(|health| health.ranks[seat.number].loaded = progress);
            Link::load(channel, request, limit, report).await.map_err(Fault::of(member))
        });
        // A rank that has loaded is not being listened to, but its death should not wait for the others.
        let exits = select_all(self.ranks.iter_mut().map(|rank| Box::pin(rank.exited())));
        let mut group = tokio::select! {
            loaded = try_join_all(loads) => Group::new(loaded?),
            (_, member, _) = exits => return Err(Fault { member, cause: anyhow!("it exited") }),
        };
        let began = Instant::now();
        group.warm_up(limit).await?;
        tracing::info!("Warmed up in {:.2} s", began.elapsed().as_secs_f64());
        Ok(group)
    }

    /// Returns the folder of the ranks' sockets.
    fn spawn(&mut self) -> Result<TempDir> {
        let mut builder = tempfile::Builder::new();
        builder.prefix("pypto-serving-").permissions(Permissions::from_mode(0o700));
        let usual = std::env::temp_dir();
        let fits = usual.to_str().is_some_and(|path| path.len() <= MAX_TEMP_DIR_BYTES);
        let folder = if fits { builder.tempdir_in(usual) } else { builder.tempdir_in("/tmp") }?;

        let shared_memory = memfd_create(c"pypto-collectives", MFdFlags::MFD_CLOEXEC)?;
        for seat in &self.seats {
            let rank = Rank::spawn(seat.number, folder.path(), &shared_memory, Arc::clone(&seat.log))?;
            self.board.send_modify(|health| health.ranks[seat.number].pid = rank.pid());
            self.ranks.push(rank);
        }
        Ok(folder)
    }

    /// Stops the ranks, and logs which one failed, how, and what it said last.
    async fn investigate(&mut self, Fault { mut member, cause }: Fault) -> anyhow::Error {
        let is_first_start = self.board.borrow().ranks[self.seats[0].number].state == RankState::Loading;
        let state = if is_first_start { RankState::Stopped } else { RankState::Restarting };
        self.update(|rank| rank.state = state);
        if cause.is::<Refusal>() && is_first_start {
            return cause;
        }

        let mut verdict = format!("failed: {cause:#}");
        if !self.ranks.is_empty() {
            let exits = select_all(self.ranks.iter_mut().map(|rank| Box::pin(rank.exited())));
            if let Ok((Ok(status), dead, _)) = timeout(EXIT_GRACE, exits).await {
                (member, verdict) = (dead, format!("exited ({status})"));
            }
        }
        let number = self.seats[0].number + member;
        if !is_first_start {
            tracing::error!("rank {number} {verdict}");
        }
        for line in self.stop(state).await.into_iter().nth(member).unwrap_or_default() {
            tracing::warn!("Last lines of rank {number}: {line}");
        }
        anyhow!("rank {number} {verdict}")
    }

    fn update(&self, change: impl Fn(&mut RankHealth)) {
        self.board
            .send_modify(|health| self.seats.iter().for_each(|seat| change(&mut health.ranks[seat.number])));
    }
}
