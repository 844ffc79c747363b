//! The engine loop: the task that owns the schedulers, one for each DP rank of each replica. It keeps each replica a
//! step ahead (overlap scheduling), so the router's own work is never on the path from one step to the next. When a
//! replica goes down, its requests are queued again with the tokens they have.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use anyhow::Result;
use pypto_proto::{AdapterWeights, Step};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio::time::Instant;

use super::canary::Canary;
use super::restarts::RestartBudget;
use crate::error::RequestError;
use crate::monitoring::metrics::Metrics;
use crate::profile::{Span, SpanKind};
use crate::scheduler::{
    Job, Request, RequestId, Scheduler, Transition, Update, owed_steps, schedule_replica,
};
use crate::supervisor::{Liveness, ReplicaEvent};

type Visitor = Box<dyn FnOnce(&mut [Scheduler]) + Send>;

pub enum Command {
    Submit(Vec<Submission>),
    Abort(RequestId),
    Drain,
    /// The visitor is called with all the schedulers, between two steps.
    Visit(Visitor),
    Replica(usize, ReplicaEvent),
}

/// One request on its way to the driver.
pub struct Submission {
    pub id: RequestId,
    pub request: Request,
    /// The weights of the request's LoRA adapter, which the scheduler never sees.
    pub adapter_weights: Option<Arc<AdapterWeights>>,
    pub events: mpsc::UnboundedSender<ClientEvent>,
    pub permit: OwnedSemaphorePermit,
}

/// What the driver tells a request's [`super::Generation`].
pub enum ClientEvent {
    /// The request is now on this DP rank.
    Routed(RequestId, usize),
    /// The scheduler has moved the request at this time.
    Moved(RequestId, Transition, Instant),
    /// A step has advanced the request, and ended at this time.
    Advanced(Update, Instant),
    Failed(RequestError),
}

/// What the driver keeps of a request for as long as it is open.
struct Client {
    dp_rank: usize,
    /// Any worker may need the adapter's weights until the request ends, even if the adapter has been unloaded.
    adapter_weights: Option<Arc<AdapterWeights>>,
    events: mpsc::UnboundedSender<ClientEvent>,
    permit: OwnedSemaphorePermit,
}

pub struct Driver {
    /// The scheduler of each DP rank, one replica's after another's.
    schedulers: Vec<Scheduler>,
    /// Where each replica takes steps, while it is up.
    replicas: Vec<Option<mpsc::UnboundedSender<Vec<Step>>>>,
    /// How well each replica keeps going, while it is up.
    liveness: Vec<Liveness>,
    /// The canary of each DP rank.
    canaries: Vec<Canary>,
    /// The DP rank that got the last request.
    last_routed: usize,
    commands: mpsc::UnboundedReceiver<Command>,
    clients: HashMap<RequestId, Client>,
    /// The updates that have not been delivered yet.
    updates: Vec<Update>,
    restarts: RestartBudget,
    metrics: Arc<Metrics>,
    draining: bool,
}

impl Driver {
    pub(super) fn new(
        schedulers: Vec<Scheduler>,
        replicas: usize,
        commands: mpsc::UnboundedReceiver<Command>,
        restarts: RestartBudget,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            canaries: vec![Canary::default(); schedulers.len()],
            last_routed: schedulers.len() - 1,
            schedulers,
            replicas: vec![None; replicas],
            liveness: vec![Liveness::Advancing; replicas],
            commands,
            clients: HashMap::new(),
            updates: Vec::new(),
            restarts,
            metrics,
            draining: false,
        }
    }

    /// Runs the engine loop until it is drained, or until the restart budget is spent.
    pub async fn run(&mut self) -> Result<()> {
        tracing::info!("Engine loop started");
        let mut commands = Vec::new();
        while !(self.draining && self.clients.is_empty()) && self.receive(&mut commands).await {
            for command in commands.drain(..) {
                self.handle(command);
            }
            for replica in 0..self.replicas.len() {
                self.send_steps(replica);
            }
            // The metrics come before the updates, so that a client with its answer also sees it in the metrics.
            self.record_metrics();
            self.deliver();
            self.restarts.check(|| self.schedulers.iter().flat_map(Scheduler::suspected_faults).collect())?;
        }
        // A last request that was aborted may have left a worker waiting for the step that it was promised.
        for replica in 0..self.replicas.len() {
            if let (Some(steps), Some(outbox)) =
                (owed_steps(self.schedulers_of(replica)), &self.replicas[replica])
            {
                let _ = outbox.send(steps);
            }
        }
        Ok(())
    }

    /// Schedules and sends steps until a replica that is up has enough in flight, or there is nothing to run.
    fn send_steps(&mut self, replica: usize) {
        let Some(outbox) = self.replicas[replica].clone() else { return };
        while self.schedulers_of(replica)[0].wants_step() {
            let mut span = Span::begin(SpanKind::SCHEDULE);
            let Some(mut steps) = schedule_replica(self.schedulers_of(replica)) else { return };
            span.note("sequences", || steps.iter().map(|step| step.work.len()).sum::<usize>());
            for step in &mut steps {
                self.attach_adapter_weights(step);
            }
            // If the replica has just failed, its report is on the way.
            let _ = outbox.send(steps);
        }
    }

    /// Fills in the weights of the adapter that `step` names as new to its worker, if it names one.
    fn attach_adapter_weights(&self, step: &mut Step) {
        let Some(sent) = step.adapters.as_mut().and_then(|changes| changes.sent.as_mut()) else { return };
        let mut in_use = self.clients.values().filter_map(|client| client.adapter_weights.as_deref());
        let weights = in_use.find(|weights| weights.id == sent.id);
        // The matrices are reference-counted, so this copies none of them.
        sent.clone_from(weights.expect("the step admits an open request that has the adapter"));
    }

    /// Waits for commands. Returns false once no more can come.
    async fn receive(&mut self, commands: &mut Vec<Command>) -> bool {
        let is_stepping = self.schedulers.iter().any(|scheduler| scheduler.steps_in_flight() > 0);
        let _span = is_stepping.then(|| Span::begin(SpanKind::WAIT));
        self.commands.recv_many(commands, usize::MAX).await > 0
    }

    /// Ends every open request with `error`.
    pub fn fail_all(self, error: &RequestError) {
        for client in self.clients.into_values() {
            let _ = client.events.send(ClientEvent::Failed(error.clone()));
        }
    }

    fn handle(&mut self, command: Command) {
        match command {
            Command::Submit(submissions) => {
                for Submission { id, request, adapter_weights, events, permit } in submissions {
                    self.clients.insert(id, Client { dp_rank: 0, adapter_weights, events, permit });
                    self.route(self.schedulers[0].job(id, request));
                }
            }
            Command::Abort(id) => {
                if let Some(client) = self.clients.remove(&id)
                    && let Some(job) = self.schedulers[client.dp_rank].abort(id)
                {
                    // Otherwise a client that gives up on a suspect and retries would spend the restart budget.
                    self.restarts.refund(job.suspected_of());
                }
            }
            Command::Visit(visitor) => visitor(&mut self.schedulers),
            Command::Drain => self.draining = true,
            Command::Replica(index, event) => self.handle_replica_event(index, event),
        }
    }

    fn handle_replica_event(&mut self, index: usize, event: ReplicaEvent) {
        match event {
            ReplicaEvent::StepFinished { results, elapsed } => {
                let mut span = Span::begin(SpanKind::APPLY_RESULT);
                span.note("sequences", || results.iter().map(|step| step.results.len()).sum::<usize>());
                for (dp_rank, result) in (index * results.len()..).zip(results) {
                    let updates = self.schedulers[dp_rank].apply_result(result, elapsed);
                    if self.canaries[dp_rank].observe(&updates, &mut self.schedulers[dp_rank]) {
                        // The supervisor takes the end of its channel for a fault.
                        self.replicas[index] = Some(mpsc::unbounded_channel().0);
                    }
                    self.updates.extend(updates);
                }
            }
            ReplicaEvent::Spawned { has_quarantined } => {
                self.restarts.mark_spawned(index);
                let _ =
                    has_quarantined.send(self.schedulers_of(index).iter().any(Scheduler::has_quarantined));
            }
            ReplicaEvent::LivenessChanged(liveness) => {
                self.liveness[index] = liveness;
                self.reroute();
            }
            ReplicaEvent::Up(steps) => {
                self.restarts.mark_up(index);
                self.replicas[index] = Some(steps);
                self.liveness[index] = Liveness::Advancing;
                self.fail_quarantined(index);
                self.reroute();
            }
            ReplicaEvent::Asleep => {
                self.reset_canaries();
                self.replicas[index] = None;
                self.schedulers_of(index).iter_mut().for_each(Scheduler::forget_workers);
            }
            ReplicaEvent::Down(outage) => {
                self.reset_canaries();
                let fault = self.restarts.charge(index, outage, Instant::now());
                if self.replicas[index].take().is_none() {
                    self.schedulers_of(index).iter_mut().for_each(Scheduler::release_quarantined);
                }
                for scheduler in self.schedulers_of(index) {
                    scheduler.recover(fault);
                }
                self.reroute();
            }
        }
    }

    fn reset_canaries(&mut self) {
        for (canary, scheduler) in self.canaries.iter_mut().zip(&mut self.schedulers) {
            canary.reset(scheduler);
        }
    }

    fn schedulers_of(&mut self, replica: usize) -> &mut [Scheduler] {
        let count = self.schedulers.len() / self.replicas.len();
        &mut self.schedulers[replica * count..][..count]
    }

    /// Returns the liveness of a DP rank's replica, or `None` while that is down.
    fn liveness_of(&self, dp_rank: usize) -> Option<Liveness> {
        let replica = dp_rank * self.replicas.len() / self.schedulers.len();
        self.replicas[replica].is_some().then_some(self.liveness[replica])
    }

    /// Shares out all waiting requests anew, after a replica has stopped or begun to advance.
    fn reroute(&mut self) {
        if self.schedulers.len() == 1 {
            return;
        }
        self.reset_canaries();
        let any_advances =
            (0..self.schedulers.len()).any(|dp_rank| self.liveness_of(dp_rank) == Some(Liveness::Advancing));
        let mut jobs = Vec::new();
        for dp_rank in 0..self.schedulers.len() {
            // An overdue step may be some request's doing, so its requests stay and take the strike.
            if any_advances && self.liveness_of(dp_rank) == Some(Liveness::Frozen) {
                self.schedulers[dp_rank].requeue_running();
            }
            jobs.extend(self.schedulers[dp_rank].take_movable());
        }
        jobs.sort_by_key(|job| job.id);
        for job in jobs {
            self.route(job);
        }
    }

    /// Fails the requests that were quarantined after a replica's last fault, now that it has passed its probe.
    fn fail_quarantined(&mut self, replica: usize) {
        for job in
            Vec::from_iter(self.schedulers_of(replica).iter_mut().flat_map(Scheduler::take_quarantined))
        {
            let faults = job.suspected_of();
            self.restarts.refund(faults);
            tracing::error!(
                "Request {:?} is the cause of the last {} faults, and fails alone",
                job.name(),
                faults.len()
            );
            if let Some(client) = self.clients.remove(&job.id) {
                let _ = client.events.send(ClientEvent::Failed(RequestError::KillsWorkers));
            }
        }
    }

    /// Queues a request where it has the fewest tokens to wait for, counting those of its own that are
    /// not cached there. DP ranks that are up and advancing come first, and equals take turns. The choices of one
    /// prompt stay together, to share its pages.
    fn route(&mut self, mut job: Job) {
        let count = self.schedulers.len();
        let leader = job.leader.filter(|_| job.is_new()).and_then(|leader| self.clients.get(&leader));
        if let Some(leader) =
            leader.filter(|leader| self.liveness_of(leader.dp_rank) == Some(Liveness::Advancing))
        {
            self.last_routed = leader.dp_rank;
        } else if count > 1 {
            let in_turn = (1..=count).map(|offset| (self.last_routed + offset) % count);
            let cost = |&dp_rank: &usize| {
                (
                    self.liveness_of(dp_rank).is_none(),
                    self.liveness_of(dp_rank),
                    self.schedulers[dp_rank].cost(&mut job),
                )
            };
            self.last_routed = in_turn.min_by_key(cost).expect("there is a dp_rank");
        }
        let client = self.clients.get_mut(&job.id).expect("a queued request has a client");
        client.dp_rank = self.last_routed;
        let _ = client.events.send(ClientEvent::Routed(job.id, client.dp_rank));
        self.schedulers[client.dp_rank].enqueue(job);
    }

    /// Sends the updates to their clients.
    fn deliver(&mut self) {
        let _span = (!self.updates.is_empty()).then(|| Span::begin(SpanKind::DELIVER));
        let now = Instant::now();
        for update in self.updates.drain(..) {
            let Entry::Occupied(client) = self.clients.entry(update.request) else { continue };
            // A client that has gone misses its update.
            if update.end.is_some() {
                let Client { events, permit, .. } = client.remove();
                // The permit goes first, so that the client's next request finds it free.
                drop(permit);
                let _ = events.send(ClientEvent::Advanced(update, now));
            } else {
                let _ = client.get().events.send(ClientEvent::Advanced(update, now));
            }
        }
    }

    fn record_metrics(&mut self) {
        for (scheduler, metrics) in self.schedulers.iter_mut().zip(&self.metrics.dp_ranks) {
            let stats = scheduler.take_stats();
            for (id, transition) in stats.transitions {
                if let Some(client) = self.clients.get(&id) {
                    let _ = client.events.send(ClientEvent::Moved(id, transition, Instant::now()));
                }
            }
            metrics.running.set(scheduler.running() as i64);
            metrics.waiting.set(scheduler.waiting() as i64);
            metrics.steps_in_flight.set(scheduler.steps_in_flight() as i64);
            metrics.cache_usage.set(scheduler.cache_usage());
            metrics.prefix_queries.inc_by(stats.prefix_queries);
            metrics.prefix_hits.inc_by(stats.prefix_hits);
            metrics.host_queries.inc_by(stats.host_queries);
            metrics.host_hits.inc_by(stats.host_hits);
            metrics.prefill_tokens.inc_by(stats.prefill_tokens);
            metrics.preemptions.inc_by(stats.preemptions);
            metrics.drafts.inc_by(stats.drafts);
            metrics.draft_tokens.inc_by(stats.draft_tokens);
            for (position, count) in stats.accepted_per_position.into_iter().enumerate() {
                metrics.accepted_tokens.inc_by(count);
                metrics.accepted_at(position).inc_by(count);
            }
        }
    }
}
