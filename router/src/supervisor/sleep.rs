//! A replica while the server sleeps.
//!
//! Its cards may be lent out, so a rank that fails now is not started again until the weights are wanted. Weights
//! that are gone come back by an ordinary start of fresh processes, with its checks that the model is the same.

use std::time::Duration;

use anyhow::anyhow;
use pypto_proto::residence::Weights;
use pypto_proto::{Description, LoadRequest, Residence};
use tokio::sync::{mpsc, oneshot};

use super::group::{Fault, Group};
use super::replica::{Replica, first_exit};
use crate::engine::{Outage, OutageKind};
use crate::health::RankState;

/// Enough for a worker to let go of its last rank. Other replicas should not wait long for a host that is away.
const WAKE_PATIENCE: Duration = Duration::from_secs(5);

/// Where a replica's weights and cache are to be.
pub struct Order {
    pub wanted: Residence,
    pub done: oneshot::Sender<Result<(), Outage>>,
}

pub type Orders = mpsc::UnboundedReceiver<Order>;

/// Never returns once no more can come.
pub async fn next_order(orders: &mut Orders) -> Order {
    match orders.recv().await {
        Some(order) => order,
        None => std::future::pending().await,
    }
}

impl Replica {
    /// Obeys `order` and those after it, until it is time to serve. There is no group if a host is away then.
    pub(super) async fn sleep(
        &mut self,
        mut group: Option<Group>,
        mut order: Order,
        orders: &mut Orders,
        request: &LoadRequest,
        before: &Description,
    ) -> Option<Group> {
        self.update(|rank| rank.state = RankState::Sleeping);
        loop {
            let outcome = self.reach(order.wanted, &mut group, request, before).await;
            let may_serve =
                outcome.as_ref().err().is_none_or(|outage| outage.kind == OutageKind::HostStillAway);
            if order.wanted == Residence::default() && may_serve {
                if group.is_some() {
                    self.update(|rank| rank.state = RankState::Serving);
                }
                let _ = order.done.send(outcome);
                return group;
            }
            let _ = order.done.send(outcome);
            order = loop {
                tokio::select! {
                    order = next_order(orders) => break order,
                    (member, _) = first_exit(&mut self.ranks) => {
                        group = None;
                        self.give_up(Fault { member, cause: anyhow!("it exited") }).await;
                    }
                }
            };
        }
    }

    /// `group` is there as long as the ranks have their weights. Only bringing those back can fail.
    async fn reach(
        &mut self,
        wanted: Residence,
        group: &mut Option<Group>,
        request: &LoadRequest,
        before: &Description,
    ) -> Result<(), Outage> {
        let limits = (self.settings.init_timeout, self.settings.step_timeout);
        if let Some(mut loaded) = group.take() {
            match loaded.reside(wanted, limits).await {
                Ok(()) => *group = (wanted.weights() != Weights::Dropped).then_some(loaded),
                Err(fault) => self.give_up(fault).await,
            }
        }
        if group.is_some() || wanted.weights() != Weights::OnDevice {
            return Ok(());
        }
        self.stop(RankState::Sleeping).await;
        let reload = async {
            self.seat_ranks(WAKE_PATIENCE).await?;
            let mut loaded = self.load(request, Some(before)).await?;
            loaded.reside(wanted, limits).await.map(|()| loaded)
        };
        match reload.await {
            Ok(loaded) => *group = Some(loaded),
            Err(fault) => return Err(self.investigate(fault, RankState::Sleeping).await),
        }
        Ok(())
    }

    async fn give_up(&mut self, fault: Fault) {
        let verdict = self.investigate(fault, RankState::Sleeping).await.cause;
        self.update(|rank| rank.restarts += 1);
        tracing::warn!("{verdict}; its replica will be loaded from the checkpoint when it wakes");
    }
}
