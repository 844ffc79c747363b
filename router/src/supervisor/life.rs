//! A replica's life after its first start: it serves, is restarted after each fault, and sleeps when told to.

use std::time::{Duration, Instant};

use pypto_proto::{Description, LoadRequest};
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::group::{Fault, Group};
use super::replica::Replica;
use super::sleep::{Order, Orders, next_order};
use crate::engine::{OutageKind, Report, Reporter};
use crate::health::RankState;

/// The pause before a restart. It doubles for each fault with no finished step since the last.
const FIRST_PAUSE: Duration = Duration::from_millis(25);
/// What keeps ranks from starting, such as storage that is away, takes longer to pass.
const FAILED_START_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

enum Phase {
    Serving(Group),
    /// Without a fault, it has woken to find a host away.
    Restarting(Option<Fault>),
    Sleeping(Option<Group>, Order),
}

struct Life<'a> {
    replica: &'a mut Replica,
    request: &'a LoadRequest,
    description: Description,
    engine: Reporter,
    orders: Orders,
    pause: Duration,
}

impl Replica {
    /// Runs `group`, and replaces it after each fault. The engine decides when that has to end.
    pub async fn supervise(&mut self, group: Group, request: &LoadRequest, engine: Reporter, orders: Orders) {
        let description = group.description.clone();
        let mut life = Life { replica: self, request, description, engine, orders, pause: FIRST_PAUSE };
        let mut phase = Phase::Serving(group);
        loop {
            phase = match phase {
                Phase::Serving(group) => life.serve(group).await,
                Phase::Restarting(fault) => life.restart(fault).await,
                Phase::Sleeping(group, order) => life.sleep(group, order).await,
            }
        }
    }
}

impl Life<'_> {
    async fn serve(&mut self, mut group: Group) -> Phase {
        let (steps, inbox) = mpsc::unbounded_channel();
        self.engine.report(self.replica.index, Report::Up(steps));
        let settled = |result| {
            self.pause = FIRST_PAUSE;
            self.engine.report(self.replica.index, Report::Settled(result));
        };
        tokio::select! {
            fault = group.run(inbox, self.replica.settings.step_timeout, settled) => Phase::Restarting(Some(fault)),
            order = next_order(&mut self.orders) => Phase::Sleeping(Some(group), order),
        }
    }

    async fn restart(&mut self, mut fault: Option<Fault>) -> Phase {
        let Self { replica, request, description, engine, orders, pause } = self;
        let (began, index, patience) = (Instant::now(), replica.index, replica.settings.init_timeout);
        let mut lacks_host = fault.is_none();
        replica.update(|rank| rank.state = RankState::Restarting);
        loop {
            if let Some(fault) = fault {
                let mut outage = replica.investigate(fault, RankState::Restarting).await;
                // After a reboot, a worker may answer before its host has a driver or its storage.
                match outage.kind {
                    OutageKind::RankFailed if !lacks_host => {}
                    OutageKind::RankFailed if began.elapsed() < patience => {
                        outage.kind = OutageKind::HostNotReady
                    }
                    OutageKind::RankFailed => outage.kind = OutageKind::HostStillAway,
                    _ => lacks_host = true,
                }
                engine.report(index, Report::Down(outage));
            }
            let attempt = async {
                sleep(*pause).await;
                *pause = LONGEST_PAUSE.min(2 * *pause);
                replica.update(|rank| rank.restarts += 1);
                replica.seat_ranks(patience).await?;
                engine.report(index, Report::Seated);
                replica.load(request, Some(description)).await
            };
            let loaded = tokio::select! {
                loaded = attempt => loaded,
                order = next_order(orders) => {
                    replica.stop(RankState::Sleeping).await;
                    return Phase::Sleeping(None, order);
                }
            };
            match loaded {
                Ok(group) => {
                    replica.update(|rank| rank.state = RankState::Serving);
                    tracing::info!("Replica {index} is back after {:.2} s", began.elapsed().as_secs_f64());
                    return Phase::Serving(group);
                }
                Err(next) => (fault, *pause) = (Some(next), FAILED_START_PAUSE.max(*pause)),
            }
        }
    }

    async fn sleep(&mut self, group: Option<Group>, order: Order) -> Phase {
        self.engine.report(self.replica.index, Report::Asleep);
        let awake = self.replica.sleep(group, order, &mut self.orders, self.request, &self.description).await;
        awake.map_or(Phase::Restarting(None), Phase::Serving)
    }
}
