//! Requests in, tokens out. HTTP and offline generation both go through an [`Engine`].
//!
//! The `driver` task owns the schedulers and never waits for a client: it puts updates on each
//! client's own unbounded channel, which `max_tokens` bounds in practice. Text is made at the
//! receiving end, in a [`Generation`].

mod choice;
mod door;
mod driver;
mod failures;
mod generation;
mod restarts;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use pypto_proto::Description;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

use self::choice::Choice;
pub use self::choice::{Delta, Finish, Placed};
pub use self::door::Door;
use self::driver::{Command, Submission};
pub use self::driver::{Driver, Pace, Report};
pub use self::generation::{Generation, Usage};
use self::restarts::RestartBudget;
pub use self::restarts::{Outage, OutageKind};
use crate::error::{RequestError, invalid};
use crate::metrics::Metrics;
use crate::request::Prepared;
use crate::scheduler::{AdaptersInUse, Policy, Request, RequestId, Reset, Scheduler};
use crate::text::Tokenizer;

#[derive(Clone, Copy, Debug)]
pub struct EngineSettings {
    pub policy: Policy,
    /// How many requests may be open beyond those that can run.
    pub max_queued: usize,
    /// In ten minutes, over all replicas.
    pub max_restarts: usize,
}

pub struct Engine {
    commands: mpsc::UnboundedSender<Command>,
    door: Door,
    next_request: AtomicU64,
    tokenizer: Arc<Tokenizer>,
    metrics: Arc<Metrics>,
}

impl Engine {
    /// Nothing happens until the driver runs.
    pub fn new(
        settings: EngineSettings,
        replicas: &[&Description],
        tokenizer: Arc<Tokenizer>,
        metrics: Arc<Metrics>,
    ) -> (Self, Driver) {
        let (commands, inbox) = mpsc::unbounded_channel();
        let lanes =
            replicas.iter().flat_map(|&replica| std::iter::repeat_n(replica, replica.lanes.max(1) as usize));
        let schedulers = lanes.clone().map(|lane| Scheduler::new(lane, settings.policy)).collect();
        let restarts = RestartBudget::new(settings.max_restarts, replicas.len());
        let driver = Driver::new(schedulers, replicas.len(), inbox, restarts, Arc::clone(&metrics));
        let capacity = lanes.map(|lane| lane.max_sequences as usize).sum::<usize>() + settings.max_queued;
        let door = Door::new(capacity);
        (Self { commands, door, next_request: AtomicU64::new(0), tokenizer, metrics }, driver)
    }

    /// How many requests can be open at once.
    pub fn capacity(&self) -> usize {
        self.door.capacity()
    }

    pub fn door(&self) -> Door {
        self.door.clone()
    }

    /// Lets a caller turn a request away before spending anything on it.
    pub fn check_room(&self) -> Result<(), RequestError> {
        self.door.check_room()
    }

    pub fn reporter(&self) -> Reporter {
        Reporter(self.commands.clone())
    }

    /// Queues all of `prompts`, or none. Dropping the generation aborts what is left of them.
    pub fn submit(&self, prompts: Vec<Prepared>) -> Result<Generation, RequestError> {
        let count = prompts.len();
        if count > self.capacity() {
            return Err(invalid(
                if prompts.iter().any(|prompt| prompt.request.choice > 0) { "n" } else { "prompt" },
                format!("{count} answers are more than the {} that the queue holds", self.capacity()),
            ));
        }
        self.enqueue(self.first_id(count), 0, prompts, self.door.enter(count)?)
    }

    /// Each of a call's `prompts` waits for a place of its own, and is not refused. So a call is never too large.
    pub fn submit_when_free(
        &self,
        prompts: Vec<Prepared>,
    ) -> impl Iterator<Item = impl Future<Output = Result<Generation, RequestError>>> {
        let call = self.first_id(prompts.len());
        (0..).zip(prompts).map(move |(index, prompt)| async move {
            self.enqueue(call, index, vec![prompt], self.door.enter_when_free().await)
        })
    }

    /// Sets aside consecutive ids for the requests of one call.
    fn first_id(&self, requests: usize) -> u64 {
        self.next_request.fetch_add(requests as u64, Ordering::Relaxed)
    }

    /// `prompts` are those of the call from `first_index` on.
    fn enqueue(
        &self,
        call: u64,
        first_index: u64,
        prompts: Vec<Prepared>,
        mut places: OwnedSemaphorePermit,
    ) -> Result<Generation, RequestError> {
        let (events, inbox) = mpsc::unbounded_channel();

        let (mut choices, mut submissions) = (Vec::new(), Vec::new());
        for (index, Prepared { request, text }) in prompts.into_iter().enumerate() {
            let index_in_call = first_index + index as u64;
            let (id, request) = (RequestId(call + index_in_call), Request { index_in_call, ..request });
            choices.push(Choice::new(index, id, &request, text));
            let place = places.split(1).expect("there is a place for each prompt");
            submissions.push(Submission { id, request, events: events.clone(), place });
        }
        self.commands.send(Command::Submit(submissions)).map_err(|_| stopping())?;
        Ok(Generation::new(
            choices,
            inbox,
            self.commands.clone(),
            Arc::clone(&self.tokenizer),
            Arc::clone(&self.metrics),
        ))
    }

    /// Has the driver call `work` with each lane. The results are none if it has ended.
    fn visit<T: Send + 'static>(
        &self,
        work: impl FnMut(&mut Scheduler) -> T + Send + 'static,
    ) -> impl Future<Output = Vec<T>> {
        let (answer, answered) = oneshot::channel();
        let visitor = |lanes: &mut [Scheduler]| _ = answer.send(lanes.iter_mut().map(work).collect());
        let _ = self.commands.send(Command::Visit(Box::new(visitor)));
        async { answered.await.unwrap_or_default() }
    }

    /// Returns once the driver has got round to it, or has ended.
    pub async fn ping(&self) {
        self.visit(|_| ()).await;
    }

    /// Returns once no earlier prompt can be a cache hit.
    pub async fn reset_prefix_cache(&self, reset: Reset) {
        self.visit(move |lane| lane.reset_prefix_cache(reset)).await;
    }

    /// After a load, an unload or a pin.
    pub fn adapters_changed(&self) {
        drop(self.visit(Scheduler::sweep_adapters));
    }

    /// For each lane.
    pub async fn adapters_in_use(&self) -> Vec<AdaptersInUse> {
        self.visit(|lane| lane.adapters_in_use()).await
    }

    /// Makes the driver return once no request is open.
    pub fn drain(&self) {
        let _ = self.commands.send(Command::Drain);
    }
}

/// How supervisors reach the engine.
pub struct Reporter(mpsc::UnboundedSender<Command>);

impl Reporter {
    pub fn report(&self, replica: usize, report: Report) {
        let _ = self.0.send(Command::Replica(replica, report));
    }
}

fn stopping() -> RequestError {
    RequestError::Unavailable("the request was aborted because the server is stopping".into())
}
