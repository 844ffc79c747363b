//! The task that owns the schedulers, one for each lane of each replica. It keeps each replica a step ahead, so the
//! router's own work is never on the path from one step to the next. When a replica goes down, its
//! requests are queued again with the tokens they have.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use anyhow::Result;
use pypto_proto::{Step, StepResult};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio::time::Instant;

use super::failures::Failures;
use super::restarts::{Outage, RestartBudget};
use crate::error::RequestError;
use crate::metrics::Metrics;
use crate::profile::{Kind, Span};
use crate::scheduler::{Job, Request, RequestId, Scheduler, Update, plan};

/// One running and one waiting behind it. More would only delay new requests.
const STEPS_IN_FLIGHT: usize = 2;

type Visitor = Box<dyn FnOnce(&mut [Scheduler]) + Send>;

pub enum Command {
    Submit(Vec<Submission>),
    Abort(RequestId),
    Drain,
    /// Is given every lane, between two plans.
    Visit(Visitor),
    Replica(usize, Report),
}

/// What a replica's supervisor tells the engine. Steps and results come one for each lane.
pub enum Report {
    /// It has a process for each rank again, and is loading. If a request is accused of its last fault, it has to
    /// pass a probe before it reports that it is up.
    Seated {
        has_accused: oneshot::Sender<bool>,
    },
    /// It is ready for steps, with an empty cache.
    Up(mpsc::UnboundedSender<Vec<Step>>),
    Settled(Vec<StepResult>),
    Paced(Pace),
    Down(Outage),
    /// It takes no steps until it is up again. No request is open.
    Asleep,
}

/// How well a replica that is up keeps going, best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pace {
    Advancing,
    /// Its step is taking far longer than any before.
    Overdue,
    /// One of its ranks does not even answer heartbeats.
    Frozen,
}

pub struct Submission {
    pub id: RequestId,
    pub request: Request,
    pub events: mpsc::UnboundedSender<Event>,
    pub place: OwnedSemaphorePermit,
}

pub enum Event {
    /// The request is now in this lane.
    Routed(RequestId, usize),
    /// With the time when its step ended.
    Advanced(Update, Instant),
    Failed(RequestError),
}

struct Client {
    lane: usize,
    events: mpsc::UnboundedSender<Event>,
    place: OwnedSemaphorePermit,
}

pub struct Driver {
    /// One replica's after another's.
    lanes: Vec<Scheduler>,
    /// Where each replica takes steps, while it is up.
    replicas: Vec<Option<mpsc::UnboundedSender<Vec<Step>>>>,
    paces: Vec<Pace>,
    /// There is one for each lane.
    failures: Vec<Failures>,
    last_routed: usize,
    commands: mpsc::UnboundedReceiver<Command>,
    clients: HashMap<RequestId, Client>,
    /// Not delivered yet.
    updates: Vec<Update>,
    restarts: RestartBudget,
    metrics: Arc<Metrics>,
    draining: bool,
}

impl Driver {
    pub(super) fn new(
        lanes: Vec<Scheduler>,
        replicas: usize,
        commands: mpsc::UnboundedReceiver<Command>,
        restarts: RestartBudget,
        metrics: Arc<Metrics>,
    ) -> Self {
        let (last_routed, clients, updates) = (lanes.len() - 1, HashMap::new(), Vec::new());
        let (paces, replicas) = (vec![Pace::Advancing; replicas], vec![None; replicas]);
        Self {
            failures: vec![Failures::default(); lanes.len()],
            lanes,
            replicas,
            paces,
            last_routed,
            commands,
            clients,
            updates,
            restarts,
            metrics,
            draining: false,
        }
    }

    /// Returns when drained, or when the restart budget is spent.
    pub async fn run(&mut self) -> Result<()> {
        tracing::info!("Engine loop started");
        let mut commands = Vec::new();
        while !(self.draining && self.clients.is_empty()) && self.receive(&mut commands).await {
            commands.drain(..).for_each(|command| self.obey(command));
            for replica in 0..self.replicas.len() {
                while let Some(outbox) = self.replicas[replica].clone()
                    && let lanes = self.lanes_of(replica)
                    && lanes[0].steps_in_flight() < STEPS_IN_FLIGHT
                    && let mut span = Span::begin(Kind::SCHEDULE)
                    && let Some(steps) = plan(lanes)
                {
                    span.note("sequences", || steps.iter().map(|step| step.work.len()).sum::<usize>());
                    // If the replica has just failed, its report is on the way.
                    let _ = outbox.send(steps);
                }
            }
            // Before the updates, so that a client with its answer also sees it in the metrics.
            self.record_metrics();
            self.deliver();
            self.restarts.check(|| self.lanes.iter().flat_map(Scheduler::suspected_faults).collect())?;
        }
        Ok(())
    }

    /// Returns whether any came.
    async fn receive(&mut self, commands: &mut Vec<Command>) -> bool {
        let is_stepping = self.lanes.iter().any(|lane| lane.steps_in_flight() > 0);
        let _span = is_stepping.then(|| Span::begin(Kind::WAIT));
        self.commands.recv_many(commands, usize::MAX).await > 0
    }

    /// Ends every open request with `error`.
    pub fn fail_all(self, error: &RequestError) {
        for client in self.clients.into_values() {
            let _ = client.events.send(Event::Failed(error.clone()));
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Submit(submissions) => {
                for Submission { id, request, events, place } in submissions {
                    self.clients.insert(id, Client { lane: 0, events, place });
                    self.route(self.lanes[0].job(id, request));
                }
            }
            Command::Abort(id) => {
                if let Some(client) = self.clients.remove(&id)
                    && let Some(job) = self.lanes[client.lane].abort(id)
                {
                    // Otherwise a client that gives up before the verdict and retries would spend the budget.
                    self.restarts.refund(job.suspected_of());
                }
            }
            Command::Visit(visitor) => visitor(&mut self.lanes),
            Command::Drain => self.draining = true,
            Command::Replica(index, Report::Settled(results)) => {
                let mut span = Span::begin(Kind::SETTLE);
                span.note("sequences", || results.iter().map(|step| step.results.len()).sum::<usize>());
                for (lane, result) in (index * results.len()..).zip(results) {
                    let updates = self.lanes[lane].settle(result);
                    if self.failures[lane].observe(&updates, &mut self.lanes[lane]) {
                        // The supervisor takes the end of its channel for a fault.
                        self.replicas[index] = Some(mpsc::unbounded_channel().0);
                    }
                    self.updates.extend(updates);
                }
            }
            Command::Replica(index, Report::Seated { has_accused }) => {
                self.restarts.is_seated(index);
                let _ = has_accused.send(self.lanes_of(index).iter().any(Scheduler::has_accused));
            }
            Command::Replica(index, Report::Paced(pace)) => {
                self.paces[index] = pace;
                self.reroute();
            }
            Command::Replica(index, Report::Up(steps)) => {
                self.restarts.is_up(index);
                (self.replicas[index], self.paces[index]) = (Some(steps), Pace::Advancing);
                self.convict(index);
                self.reroute();
            }
            Command::Replica(index, Report::Asleep) => {
                self.reset_failures();
                self.replicas[index] = None;
                self.lanes_of(index).iter_mut().for_each(Scheduler::forget_workers);
            }
            Command::Replica(index, Report::Down(outage)) => {
                self.reset_failures();
                let fault = self.restarts.charge(index, outage, Instant::now());
                if self.replicas[index].take().is_none() {
                    self.lanes_of(index).iter_mut().for_each(Scheduler::release_accused);
                }
                self.lanes_of(index).iter_mut().for_each(|lane| lane.recover(fault));
                self.reroute();
            }
        }
    }

    fn reset_failures(&mut self) {
        self.failures.iter_mut().zip(&mut self.lanes).for_each(|(failures, lane)| failures.reset(lane));
    }

    fn lanes_of(&mut self, replica: usize) -> &mut [Scheduler] {
        let count = self.lanes.len() / self.replicas.len();
        &mut self.lanes[replica * count..][..count]
    }

    /// A lane has none while its replica is down.
    fn pace(&self, lane: usize) -> Option<Pace> {
        let replica = lane * self.replicas.len() / self.lanes.len();
        self.replicas[replica].is_some().then_some(self.paces[replica])
    }

    /// Shares out all waiting requests anew, after a replica has stopped or begun to advance.
    fn reroute(&mut self) {
        if self.lanes.len() == 1 {
            return;
        }
        self.reset_failures();
        let any_advances = (0..self.lanes.len()).any(|lane| self.pace(lane) == Some(Pace::Advancing));
        let mut jobs = Vec::new();
        for lane in 0..self.lanes.len() {
            // An overdue step may be some request's doing, so its requests stay to answer for it.
            if any_advances && self.pace(lane) == Some(Pace::Frozen) {
                self.lanes[lane].requeue_running();
            }
            jobs.extend(self.lanes[lane].take_movable());
        }
        jobs.sort_by_key(|job| job.id);
        jobs.into_iter().for_each(|job| self.route(job));
    }

    /// Fails the requests that were accused of a replica's last fault, now that it has passed its probe.
    fn convict(&mut self, replica: usize) {
        for job in Vec::from_iter(self.lanes_of(replica).iter_mut().flat_map(Scheduler::take_accused)) {
            let faults = job.suspected_of();
            self.restarts.refund(faults);
            tracing::error!(
                "Request {:?} is the cause of the last {} faults, and fails alone",
                job.name(),
                faults.len()
            );
            if let Some(client) = self.clients.remove(&job.id) {
                let _ = client.events.send(Event::Failed(RequestError::KillsWorkers));
            }
        }
    }

    /// Queues a request where it has the fewest tokens to wait for, counting those of its own that are
    /// not cached there. Lanes that are up and advancing come first, and equals take turns. The choices of one
    /// prompt stay together, to share its pages.
    fn route(&mut self, mut job: Job) {
        let count = self.lanes.len();
        let leader = job.leader.filter(|_| job.is_new()).and_then(|leader| self.clients.get(&leader));
        if let Some(leader) = leader.filter(|leader| self.pace(leader.lane) == Some(Pace::Advancing)) {
            self.last_routed = leader.lane;
        } else if count > 1 {
            let in_turn = (1..=count).map(|offset| (self.last_routed + offset) % count);
            let cost =
                |&lane: &usize| (self.pace(lane).is_none(), self.pace(lane), self.lanes[lane].cost(&mut job));
            self.last_routed = in_turn.min_by_key(cost).expect("there is a lane");
        }
        let client = self.clients.get_mut(&job.id).expect("a queued request has a client");
        client.lane = self.last_routed;
        let _ = client.events.send(Event::Routed(job.id, client.lane));
        self.lanes[client.lane].enqueue(job);
    }

    fn deliver(&mut self) {
        let _span = (!self.updates.is_empty()).then(|| Span::begin(Kind::DELIVER));
        let now = Instant::now();
        for update in self.updates.drain(..) {
            let Entry::Occupied(client) = self.clients.entry(update.request) else { continue };
            // A client that has gone misses its update.
            if update.end.is_some() {
                let Client { events, place, .. } = client.remove();
                // The place goes first, so that the client's next request finds it free.
                drop(place);
                let _ = events.send(Event::Advanced(update, now));
            } else {
                let _ = client.get().events.send(Event::Advanced(update, now));
            }
        }
    }

    fn record_metrics(&mut self) {
        for (scheduler, metrics) in self.lanes.iter_mut().zip(&self.metrics.lanes) {
            let tally = scheduler.take_tally();
            metrics.running.set(scheduler.running() as i64);
            metrics.waiting.set(scheduler.waiting() as i64);
            metrics.cache_usage.set(scheduler.cache_usage());
            metrics.prefix_queries.inc_by(tally.prefix_queries);
            metrics.prefix_hits.inc_by(tally.prefix_hits);
            metrics.host_queries.inc_by(tally.host_queries);
            metrics.host_hits.inc_by(tally.host_hits);
            metrics.prefill_tokens.inc_by(tally.prefilled);
            metrics.preemptions.inc_by(tally.preemptions);
            metrics.drafts.inc_by(tally.drafts);
            metrics.draft_tokens.inc_by(tally.drafted);
            for (place, count) in tally.accepted.into_iter().enumerate() {
                metrics.accepted_tokens.inc_by(count);
                metrics.accepted_at(place).inc_by(count);
            }
        }
    }
}
