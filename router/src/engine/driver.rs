//! The task between the scheduler and the worker. It keeps the worker a step ahead, so the
//! router's own work is never on the path from one step to the next.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use pypto_proto::{Step, StepResult};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio::time::{Instant, sleep_until};

use crate::error::RequestError;
use crate::metrics::Metrics;
use crate::scheduler::{Request, RequestId, Scheduler, Update};

/// One running and one waiting behind it. More would only delay new requests.
const STEPS_IN_FLIGHT: usize = 2;

/// A worker's step stream.
pub struct StepLink {
    pub steps: mpsc::UnboundedSender<Step>,
    pub results: tonic::Streaming<StepResult>,
}

pub enum Command {
    Submit(Vec<Submission>),
    Abort(RequestId),
    Drain,
}

pub struct Submission {
    pub id: RequestId,
    pub request: Request,
    pub events: mpsc::UnboundedSender<Event>,
    pub place: OwnedSemaphorePermit,
}

/// An update, and when its step ended.
pub type Event = Result<(Update, Instant), RequestError>;

struct Client {
    events: mpsc::UnboundedSender<Event>,
    place: OwnedSemaphorePermit,
}

pub struct Driver {
    scheduler: Scheduler,
    commands: mpsc::UnboundedReceiver<Command>,
    clients: HashMap<RequestId, Client>,
    metrics: Arc<Metrics>,
    step_timeout: Duration,
    draining: bool,
}

impl Driver {
    pub(super) fn new(
        scheduler: Scheduler,
        commands: mpsc::UnboundedReceiver<Command>,
        metrics: Arc<Metrics>,
        step_timeout: Duration,
    ) -> Self {
        Self { scheduler, commands, clients: HashMap::new(), metrics, step_timeout, draining: false }
    }

    /// Returns when drained, or with the reason why the worker cannot go on.
    pub async fn run(&mut self, mut link: StepLink) -> Result<()> {
        tracing::info!("Engine loop started");
        let (mut in_flight, mut step_began) = (0, Instant::now());
        let mut updates = Vec::new();
        loop {
            while in_flight < STEPS_IN_FLIGHT
                && let Some(step) = self.scheduler.plan()
            {
                // If the worker has gone, its results end too, with a better reason.
                let _ = link.steps.send(step);
                if in_flight == 0 {
                    step_began = Instant::now();
                }
                in_flight += 1;
            }
            // Before the updates, so that a client with its answer also sees it in the metrics.
            self.record_metrics();
            self.deliver(updates.drain(..));
            if self.draining && self.clients.is_empty() {
                return Ok(());
            }

            tokio::select! {
                result = link.results.message() => {
                    let result = result.map_err(|status| anyhow!("{}", status.message()))?;
                    updates = self.scheduler.settle(result.context("its step stream ended")?);
                    (in_flight, step_began) = (in_flight - 1, Instant::now());
                }
                Some(command) = self.commands.recv() => {
                    self.obey(command);
                    while let Ok(command) = self.commands.try_recv() {
                        self.obey(command);
                    }
                }
                () = sleep_until(step_began + self.step_timeout), if in_flight > 0 => {
                    bail!("a step took more than {:?}; --step-timeout raises the limit", self.step_timeout);
                }
            }
        }
    }

    /// Ends every open request with `error`.
    pub fn fail_all(self, error: &RequestError) {
        for client in self.clients.into_values() {
            let _ = client.events.send(Err(error.clone()));
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Submit(submissions) => {
                for Submission { id, request, events, place } in submissions {
                    self.scheduler.add(id, request);
                    self.clients.insert(id, Client { events, place });
                }
            }
            Command::Abort(id) => {
                if self.clients.remove(&id).is_some() {
                    self.scheduler.abort(id);
                }
            }
            Command::Drain => self.draining = true,
        }
    }

    /// A client that has gone misses its update, and its abort is on the way.
    fn deliver(&mut self, updates: impl Iterator<Item = Update>) {
        let now = Instant::now();
        for update in updates {
            if update.end.is_none() {
                let _ = self.clients[&update.request].events.send(Ok((update, now)));
            } else if let Some(Client { events, place }) = self.clients.remove(&update.request) {
                // First, so that the client's next request finds the place free.
                drop(place);
                let _ = events.send(Ok((update, now)));
            }
        }
    }

    fn record_metrics(&mut self) {
        let (metrics, tally) = (&self.metrics, self.scheduler.take_tally());
        metrics.running.set(self.scheduler.running() as i64);
        metrics.waiting.set(self.scheduler.waiting() as i64);
        metrics.cache_usage.set(self.scheduler.cache_usage());
        metrics.prefix_queries.inc_by(tally.prefix_queries);
        metrics.prefix_hits.inc_by(tally.prefix_hits);
        metrics.prefill_tokens.inc_by(tally.prefilled);
        metrics.preemptions.inc_by(tally.preemptions);
    }
}
