//! A replica while the server sleeps.
//!
//! The replica's cards may be lent out, so a rank that fails now is not started again until the weights are wanted.
//! Weights that are gone come back by an ordinary start of fresh processes, with its checks that the model is the same.

use std::time::Duration;

use pypto_proto::sleep_state::Weights;
use pypto_proto::{Description, LoadRequest, SleepState};
use tokio::sync::{mpsc, oneshot};

use super::events::{Outage, OutageKind};
use super::fault::Fault;
use super::rank::first_exit;
use super::rank_group::RankGroup;
use super::replica::Replica;
use crate::monitoring::health::RankState;

/// A waking replica waits this long for a listener, which is enough for that to release its last rank. Other
/// replicas should not wait long for a host that is away.
const WAKE_HOST_TIMEOUT: Duration = Duration::from_secs(5);

/// Tells a replica where its weights and KV cache are to be.
pub struct SleepCommand {
    pub wanted: SleepState,
    pub done: oneshot::Sender<Result<(), Outage>>,
}

pub type SleepCommands = mpsc::UnboundedReceiver<SleepCommand>;

/// Waits for the next command, and for ever once no more can come.
pub async fn next_command(commands: &mut SleepCommands) -> SleepCommand {
    match commands.recv().await {
        Some(command) => command,
        None => std::future::pending().await,
    }
}

impl Replica {
    /// Obeys `command` and those after it, until it is time to serve. If a host is away then, no group is returned.
    pub(super) async fn sleep(
        &mut self,
        mut group: Option<RankGroup>,
        mut command: SleepCommand,
        commands: &mut SleepCommands,
        request: &LoadRequest,
        before: &Description,
    ) -> Option<RankGroup> {
        self.set_state(RankState::Sleeping);
        loop {
            let outcome = self.set_sleep_state(command.wanted, &mut group, request, before).await;
            let may_serve = match &outcome {
                Ok(()) => true,
                Err(outage) => outage.kind == OutageKind::HostStillAway,
            };
            let is_awake = command.wanted == SleepState::default() && may_serve;
            if is_awake && group.is_some() {
                self.set_state(RankState::Serving);
            }
            let _ = command.done.send(outcome);
            if is_awake {
                return group;
            }
            command = loop {
                tokio::select! {
                    command = next_command(commands) => break command,
                    (local_rank, _) = first_exit(&mut self.ranks) => {
                        group = None;
                        self.stop_until_woken(Fault::exited(local_rank)).await;
                    }
                }
            };
        }
    }

    /// `group` is there as long as the ranks have their weights. Only bringing the weights back can fail.
    async fn set_sleep_state(
        &mut self,
        wanted: SleepState,
        group: &mut Option<RankGroup>,
        request: &LoadRequest,
        before: &Description,
    ) -> Result<(), Outage> {
        let init_timeout = self.settings.init_timeout;
        let step_timeout = self.settings.step_timeout;
        if let Some(mut loaded) = group.take() {
            match loaded.set_sleep_state(wanted, init_timeout, step_timeout).await {
                Ok(()) => *group = (wanted.weights() != Weights::Dropped).then_some(loaded),
                Err(fault) => self.stop_until_woken(fault).await,
            }
        }
        if group.is_some() || wanted.weights() != Weights::OnDevice {
            return Ok(());
        }
        self.stop(RankState::Sleeping).await;
        let reload = async {
            self.spawn_ranks(WAKE_HOST_TIMEOUT).await?;
            let mut loaded = self.load(request, Some(before)).await?;
            loaded.set_sleep_state(wanted, init_timeout, step_timeout).await?;
            Ok(loaded)
        };
        match reload.await {
            Ok(loaded) => *group = Some(loaded),
            Err(fault) => return Err(self.stop_after_fault(fault, RankState::Sleeping).await),
        }
        Ok(())
    }

    async fn stop_until_woken(&mut self, fault: Fault) {
        let cause = self.stop_after_fault(fault, RankState::Sleeping).await.cause;
        self.count_restart();
        tracing::warn!("{cause}; its replica will be loaded from the checkpoint when it wakes");
    }
}
