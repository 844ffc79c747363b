//! The task that owns the schedulers, one for each replica. It keeps each replica a step ahead, so the
//! router's own work is never on the path from one step to the next. When a replica goes down, its
//! requests are queued again with the tokens they have.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use pypto_proto::{Step, StepResult};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio::time::Instant;

use super::restarts::RestartBudget;
use crate::error::RequestError;
use crate::metrics::Metrics;
use crate::scheduler::{Job, Request, RequestId, Scheduler, Update};

/// One running and one waiting behind it. More would only delay new requests.
const STEPS_IN_FLIGHT: usize = 2;

pub enum Command {
    Submit(Vec<Submission>),
    Abort(RequestId),
    Drain,
    /// Answered by dropping it.
    Ping(oneshot::Sender<()>),
    /// Answered by dropping it.
    ResetPrefixCache(oneshot::Sender<()>),
    Replica(usize, Report),
}

/// What a replica's supervisor tells the engine.
pub enum Report {
    /// It is ready for steps, with an empty cache.
    Up(mpsc::UnboundedSender<Step>),
    Settled(StepResult),
    /// It has failed, or failed to come back, for this reason.
    Down(String),
}

pub struct Submission {
    pub id: RequestId,
    pub request: Request,
    pub events: mpsc::UnboundedSender<Event>,
    pub place: OwnedSemaphorePermit,
}

pub enum Event {
    /// The request is now with this replica.
    Routed(RequestId, usize),
    /// With the time when its step ended.
    Advanced(Update, Instant),
    Failed(RequestError),
}

struct Client {
    replica: usize,
    events: mpsc::UnboundedSender<Event>,
    place: OwnedSemaphorePermit,
}

struct Replica {
    scheduler: Scheduler,
    /// While it is up.
    steps: Option<mpsc::UnboundedSender<Step>>,
}

pub struct Driver {
    replicas: Vec<Replica>,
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
        schedulers: impl Iterator<Item = Scheduler>,
        commands: mpsc::UnboundedReceiver<Command>,
        restarts: RestartBudget,
        metrics: Arc<Metrics>,
    ) -> Self {
        let replicas: Vec<_> = schedulers.map(|scheduler| Replica { scheduler, steps: None }).collect();
        let (last_routed, clients, updates) = (replicas.len() - 1, HashMap::new(), Vec::new());
        Self { replicas, last_routed, commands, clients, updates, restarts, metrics, draining: false }
    }

    /// Returns when drained, or when the restart budget is spent.
    pub async fn run(&mut self) -> Result<()> {
        tracing::info!("Engine loop started");
        let mut commands = Vec::new();
        while !(self.draining && self.clients.is_empty())
            && self.commands.recv_many(&mut commands, usize::MAX).await > 0
        {
            commands.drain(..).for_each(|command| self.obey(command));
            for Replica { scheduler, steps } in &mut self.replicas {
                while let Some(steps) = steps
                    && scheduler.steps_in_flight() < STEPS_IN_FLIGHT
                    && let Some(step) = scheduler.plan()
                {
                    // If the replica has just failed, its report is on the way.
                    let _ = steps.send(step);
                }
            }
            // Before the updates, so that a client with its answer also sees it in the metrics.
            self.record_metrics();
            self.deliver();
            self.restarts.check(|| {
                self.replicas.iter().flat_map(|replica| replica.scheduler.suspected_faults()).collect()
            })?;
        }
        Ok(())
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
                    self.clients.insert(id, Client { replica: 0, events, place });
                    self.route(self.replicas[0].scheduler.job(id, request));
                }
            }
            Command::Abort(id) => {
                if let Some(client) = self.clients.remove(&id)
                    && let Some(job) = self.replicas[client.replica].scheduler.abort(id)
                {
                    // Otherwise a client that gives up before the verdict and retries would spend the budget.
                    self.restarts.refund(job.suspected_of());
                }
            }
            Command::Ping(answer) => drop(answer),
            Command::ResetPrefixCache(_answer) => {
                self.replicas.iter_mut().for_each(|replica| replica.scheduler.reset_prefix_cache())
            }
            Command::Drain => self.draining = true,
            Command::Replica(index, Report::Settled(result)) => {
                self.updates.extend(self.replicas[index].scheduler.settle(result))
            }
            Command::Replica(index, Report::Up(steps)) => {
                self.replicas[index].steps = Some(steps);
                self.reroute();
            }
            Command::Replica(index, Report::Down(cause)) => {
                let fault = self.restarts.charge(cause, Instant::now());
                self.replicas[index].steps = None;
                self.replicas[index].scheduler.recover(fault);
                self.reroute();
            }
        }
    }

    /// Finds a place for the requests of every replica that is down.
    fn reroute(&mut self) {
        let down = self.replicas.iter_mut().filter(|replica| replica.steps.is_none());
        for job in down.flat_map(|replica| replica.scheduler.take_waiting()).collect::<Vec<_>>() {
            let Some(faults) = job.convicted_of() else {
                self.route(job);
                continue;
            };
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
    /// not cached there. Replicas that are up come first, and equals take turns. The choices of one
    /// prompt stay together, to share its pages.
    fn route(&mut self, mut job: Job) {
        let count = self.replicas.len();
        let leader = job.leader.filter(|_| job.is_new()).and_then(|leader| self.clients.get(&leader));
        if let Some(leader) = leader.filter(|leader| self.replicas[leader.replica].steps.is_some()) {
            self.last_routed = leader.replica;
        } else if count > 1 {
            let in_turn = (1..=count).map(|offset| (self.last_routed + offset) % count);
            let cost = |&index: &usize| {
                (self.replicas[index].steps.is_none(), self.replicas[index].scheduler.cost(&mut job))
            };
            self.last_routed = in_turn.min_by_key(cost).expect("there is a replica");
        }
        let client = self.clients.get_mut(&job.id).expect("a queued request has a client");
        client.replica = self.last_routed;
        let _ = client.events.send(Event::Routed(job.id, client.replica));
        self.replicas[client.replica].scheduler.enqueue(job);
    }

    fn deliver(&mut self) {
        let now = Instant::now();
        for update in self.updates.drain(..) {
            let events = if update.end.is_some() {
                // The place goes first, so that the client's next request finds it free.
                self.clients.remove(&update.request).map(|Client { events, place, .. }| {
                    drop(place);
                    events
                })
            } else {
                self.clients.get(&update.request).map(|client| client.events.clone())
            };
            // A client that has gone misses its update.
            if let Some(events) = events {
                let _ = events.send(Event::Advanced(update, now));
            }
        }
    }

    fn record_metrics(&mut self) {
        for (Replica { scheduler, .. }, metrics) in self.replicas.iter_mut().zip(&self.metrics.replicas) {
            let tally = scheduler.take_tally();
            metrics.running.set(scheduler.running() as i64);
            metrics.waiting.set(scheduler.waiting() as i64);
            metrics.cache_usage.set(scheduler.cache_usage());
            metrics.prefix_queries.inc_by(tally.prefix_queries);
            metrics.prefix_hits.inc_by(tally.prefix_hits);
            metrics.prefill_tokens.inc_by(tally.prefilled);
            metrics.preemptions.inc_by(tally.preemptions);
        }
    }
}
