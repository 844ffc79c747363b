//! A replica's life after its first start: it serves, is restarted after each fault, and sleeps when told to.

use std::time::{Duration, Instant};

use pypto_grammar::Vocabulary;
use pypto_proto::{Description, LoadRequest};
use tokio::sync::{mpsc, oneshot};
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
/// After this many faults with no token between them, a replica must pass a probe before it serves again.
const FAULTS_BEFORE_PROBE: usize = 2;

enum Phase {
    Serving(Group),
    /// Without a fault, it has woken to find a host away.
    Restarting(Option<Fault>),
    Sleeping(Option<Group>, Order),
}

struct Life<'a> {
    replica: &'a mut Replica,
    request: &'a LoadRequest,
    vocabulary: &'a Vocabulary,
    description: Description,
    engine: Reporter,
    orders: Orders,
    pause: Duration,
    faults_since_token: usize,
}

impl Replica {
    /// Runs `group`, and replaces it after each fault. The engine decides when that has to end.
    pub async fn supervise(
        &mut self,
        group: Group,
        request: &LoadRequest,
        vocabulary: &Vocabulary,
        engine: Reporter,
        orders: Orders,
    ) {
        let description = group.description.clone();
        let mut life = Life {
            replica: self,
            request,
            vocabulary,
            description,
            engine,
            orders,
            pause: FIRST_PAUSE,
            faults_since_token: 0,
        };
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
        let pass_on = |report| {
            if let Report::Settled(steps) = &report {
                self.pause = FIRST_PAUSE;
                if steps
                    .iter()
                    .flat_map(|step| &step.results)
                    .any(|result| !result.sampled.is_empty() && result.error.is_none())
                {
                    self.faults_since_token = 0;
                }
            }
            self.engine.report(self.replica.index, report);
        };
        tokio::select! {
            fault = group.run(inbox, self.vocabulary, self.replica.settings.step_timeout, pass_on) => {
                self.faults_since_token += 1;
                Phase::Restarting(Some(fault))
            }
            order = next_order(&mut self.orders) => Phase::Sleeping(Some(group), order),
        }
    }

    async fn restart(&mut self, mut fault: Option<Fault>) -> Phase {
        let Self { replica, request, description, engine, orders, pause, faults_since_token, .. } = self;
        let (began, index, patience) = (Instant::now(), replica.index, replica.settings.init_timeout);
        let (mut lacks_host, mut was_probing) = (fault.is_none(), false);
        replica.update(|rank| rank.state = RankState::Restarting);
        loop {
            if let Some(fault) = fault {
                let mut outage = replica.investigate(fault, RankState::Restarting).await;
                // After a reboot, a worker may answer before its host has a driver or its storage.
                match outage.kind {
                    OutageKind::RankFailed if was_probing => {
                        tracing::error!("Replica {index} has failed a short request of the server's own");
                        outage.kind = OutageKind::ProbeFailed
                    }
                    OutageKind::RankFailed if !lacks_host => {}
                    OutageKind::RankFailed if began.elapsed() < patience => {
                        outage.kind = OutageKind::HostNotReady
                    }
                    OutageKind::RankFailed => outage.kind = OutageKind::HostStillAway,
                    _ => lacks_host = true,
                }
                engine.report(index, Report::Down(outage));
            }
            was_probing = false;
            let attempt = async {
                sleep(*pause).await;
                *pause = LONGEST_PAUSE.min(2 * *pause);
                replica.update(|rank| rank.restarts += 1);
                replica.seat_ranks(patience).await?;
                let (answer, has_accused) = oneshot::channel();
                engine.report(index, Report::Seated { has_accused: answer });
                let mut group = replica.load(request, Some(description)).await?;
                if has_accused.await == Ok(true) || *faults_since_token >= FAULTS_BEFORE_PROBE {
                    was_probing = true;
                    group.probe(replica.settings.step_timeout).await?;
                }
                Ok(group)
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
