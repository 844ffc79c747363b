//! One replica's ranks: starting them, stopping them, and naming the cause of a fault.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use futures_util::future::{join_all, select_all, try_join_all};
use pypto_common::Refusal;
use pypto_common::log::{Log, Record};
use pypto_proto::{Description, LoadRequest, Placement};
use tokio::sync::Barrier;
use tokio::time::timeout;

use super::group::{Fault, Group, hang};
use super::link::{Link, silence};
use super::meeting::Meeting;
use super::rank::Rank;
use super::{RankSettings, placement, seating};
use crate::engine::{Outage, OutageKind};
use crate::health::{Board, RankHealth, RankState};

/// A dying process closes its socket a moment before it has an exit status.
const EXIT_GRACE: Duration = Duration::from_millis(250);

/// What belongs to a rank, whichever process fills it.
#[derive(Clone)]
pub struct Seat {
    pub number: usize,
    /// Of its listener, if it is on another host.
    pub address: Option<String>,
    pub placement: Placement,
    pub log: Arc<Log>,
    pub cann_log: Option<PathBuf>,
}

impl fmt::Display for Seat {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "rank {}", self.number)?;
        self.address.iter().try_for_each(|address| write!(out, " at {address}"))
    }
}

pub struct Replica {
    pub(super) index: usize,
    seats: Vec<Seat>,
    pub(super) settings: RankSettings,
    board: Board,
    /// Any future here may be dropped at any point, and [`Self::stop`] still finds every process.
    pub(super) ranks: Vec<Rank>,
}

impl Replica {
    pub(super) fn new(index: usize, seats: Vec<Seat>, settings: RankSettings, board: Board) -> Self {
        Self { index, seats, settings, board, ranks: Vec::new() }
    }

    /// The first start, which ends when all replicas have reached `all_started`, or at the first failure.
    pub async fn start(&mut self, request: &LoadRequest, all_started: &Barrier) -> Result<Group> {
        let loaded = async {
            self.seat_ranks(self.settings.init_timeout).await?;
            self.load(request, None).await
        };
        let fault = match loaded.await {
            Ok(group) => tokio::select! {
                _ = all_started.wait() => {
                    self.update(|rank| rank.state = RankState::Serving);
                    return Ok(group);
                }
                (member, _) = first_exit(&mut self.ranks) => Fault { member, cause: anyhow!("it exited") },
            },
            Err(Fault { member, cause }) if cause.is::<Refusal>() => {
                // On one host, all ranks would say the same.
                let seat = &self.seats[member];
                return Err(if seat.address.is_some() { cause.context(seat.to_string()) } else { cause });
            }
            Err(fault) => fault,
        };
        Err(anyhow!(self.investigate(fault, RankState::Stopped).await.cause))
    }

    /// Kills every rank at once. Returns the last lines of each.
    pub async fn stop(&mut self, state: RankState) -> Vec<Vec<String>> {
        self.update(|rank| (rank.state, rank.pid) = (state, None));
        let last_lines = join_all(self.ranks.iter_mut().map(Rank::kill)).await;
        self.ranks.clear();
        last_lines
    }

    /// Loads and warms up the seated ranks. A restart must give the model that there was `before`.
    pub(super) async fn load(
        &mut self,
        request: &LoadRequest,
        before: Option<&Description>,
    ) -> Result<Group, Fault> {
        let RankSettings { init_timeout, step_timeout, .. } = self.settings;
        let channels: Vec<_> = self.ranks.iter().map(|rank| rank.channel.clone()).collect();
        let silences =
            select_all(channels.iter().map(|channel| Box::pin(silence(channel.clone(), step_timeout, drop))));

        let mut common = request.clone();
        if let Some(npu) = &mut common.npu {
            npu.patience_ms = (init_timeout - init_timeout / 10).as_millis() as u64;
        }
        // A card's memory is measured, and would not come out quite the same again.
        if let Some(before) = before.filter(|_| self.seats[0].placement.card.is_some()) {
            common.earlier_pages = Some(before.cache_groups[0].pages);
            common.max_sequence_tokens = Some(before.max_sequence_tokens);
        }
        let (settings, board, meeting) = (&self.settings, &self.board, Meeting::of(self.seats.len()));
        let loads = self.seats.iter().zip(channels).enumerate().map(async |(member, (seat, channel))| {
            let request = settings.request(&common, seat.number, seat.placement.clone());
            let report = |progress| board.send_modify(|health| health.ranks[seat.number].loaded = progress);
            Link::load(seat.number, channel, request, init_timeout, &meeting, report)
                .await
                .map_err(Fault::of(member))
        });
        let load = async {
            let loaded = try_join_all(loads).await?;
            if let Some(member) =
                loaded.iter().position(|(_, rank)| rank.fingerprint != loaded[0].1.fingerprint)
            {
                return Err(Fault { member, cause: other_checkpoint(&self.seats[0]) });
            }
            let mut group = Group::new(loaded);
            if before.is_some_and(|before| *before != group.description) {
                return Err(Fault {
                    member: 0,
                    cause: anyhow!("the checkpoint has changed since start-up, or the bundle has"),
                });
            }
            let began = Instant::now();
            group.warm_up(init_timeout).await?;
            tracing::info!("Warmed up in {:.2} s", began.elapsed().as_secs_f64());
            Ok(group)
        };
        tokio::select! {
            loaded = load => loaded,
            // Nobody is listening to a rank that has loaded before the others.
            (member, _) = first_exit(&mut self.ranks) => Err(Fault { member, cause: anyhow!("it exited") }),
            // Requests are waiting for a restart, so a frozen rank gets no longer than it does in a step.
            ((), member, _) = silences, if before.is_some() => Err(Fault { member, cause: hang(step_timeout) }),
        }
    }

    /// Workers on other hosts are waited for with this much `patience`.
    pub(super) async fn seat_ranks(&mut self, patience: Duration) -> Result<(), Fault> {
        match &self.settings.workers {
            Some(workers) => self.ranks = seating::claim(&mut self.seats, workers, patience).await?,
            None => seating::spawn(&self.seats, &mut self.ranks)?,
        }
        self.board.send_modify(|health| {
            for (seat, rank) in self.seats.iter().zip(&self.ranks) {
                health.ranks[seat.number].pid = Some(rank.pid);
                health.ranks[seat.number].device = placement::device_name(seat.placement.card);
            }
        });
        Ok(())
    }

    /// Stops the ranks, and says which one failed and how. Its last lines go to the log.
    pub(super) async fn investigate(&mut self, Fault { member, cause }: Fault, state: RankState) -> Outage {
        self.update(|rank| rank.state = state);
        let ended = timeout(EXIT_GRACE, first_exit(&mut self.ranks)).await;
        let (member, what) = ended.unwrap_or_else(|_| (member, format!("failed: {cause:#}")));
        let kind = match self.ranks.iter().any(Rank::is_lost) {
            true => OutageKind::HostLost,
            false if cause.is::<seating::StillAway>() => OutageKind::HostStillAway,
            false => OutageKind::RankFailed,
        };
        let last_lines = self.stop(state).await.into_iter().nth(member).unwrap_or_default();

        let seat @ Seat { number, log, cann_log, .. } = &self.seats[member];
        let advice = match (kind, cann_log) {
            (OutageKind::RankFailed, Some(folder)) => format!("; CANN's log is in {}", folder.display()),
            (OutageKind::HostStillAway, _) if state != RankState::Sleeping => {
                "; --init-timeout raises the limit".into()
            }
            _ => String::new(),
        };
        let verdict = format!("{seat} {what}{advice}");
        log.write_to_file(&Record::now("ERROR", "router", verdict.clone()));
        // A failed first start is logged as the reason why the program ends.
        if state == RankState::Restarting {
            tracing::error!("{verdict}");
        }
        last_lines.iter().for_each(|line| tracing::warn!("Last lines of rank {number}: {line}"));
        Outage { cause: verdict, kind }
    }

    pub(super) fn update(&self, change: impl Fn(&mut RankHealth)) {
        self.board
            .send_modify(|health| self.seats.iter().for_each(|seat| change(&mut health.ranks[seat.number])));
    }
}

pub(super) async fn first_exit(ranks: &mut [Rank]) -> (usize, String) {
    if ranks.is_empty() {
        return std::future::pending().await;
    }
    let (how, member, _) = select_all(ranks.iter_mut().map(|rank| Box::pin(rank.ended()))).await;
    (member, how)
}

/// Hosts each have their own copy of the model, and one may be stale.
fn other_checkpoint(first: &Seat) -> anyhow::Error {
    Refusal(format!("its checkpoint is not the same as that of {first}")).into()
}

/// Refuses replicas that have loaded different checkpoints.
pub fn check_alike(replicas: &[Replica], groups: &[Group]) -> Result<()> {
    let identity = |group: &Group| (group.description.fingerprint, group.description.digest);
    match groups.iter().position(|group| identity(group) != identity(&groups[0])) {
        Some(index) => {
            Err(other_checkpoint(&replicas[0].seats[0]).context(replicas[index].seats[0].to_string()))
        }
        None => Ok(()),
    }
}
