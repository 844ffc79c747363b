//! Sleep and wake-up, for the server as a whole. One change is made at a time, and is carried through even if its
//! caller hangs up.

use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join_all;
use pypto_proto::SleepState;
use pypto_proto::sleep_state::Weights;
use tokio::sync::{mpsc, oneshot};

use crate::engine::AdmissionGate;
use crate::error::RequestError;
use crate::monitoring::health::{HealthWatch, Wakefulness};
use crate::monitoring::metrics::Metrics;
use crate::supervisor::{Outage, OutageKind, SleepCommand, SleepCommands};

#[derive(Clone, Copy, Debug)]
pub enum SleepChange {
    /// Frees the KV cache, and moves the weights at least this far from the device.
    Sleep(Weights),
    /// Brings back the weights, the KV cache or both.
    Wake { weights: bool, cache: bool },
}

impl SleepChange {
    fn applied_to(self, mut state: SleepState) -> SleepState {
        match self {
            Self::Sleep(weights) => {
                state.set_weights(weights.max(state.weights()));
                state.frees_cache = true;
            }
            Self::Wake { weights, cache } => {
                state.set_weights(if weights { Weights::OnDevice } else { state.weights() });
                state.frees_cache &= !cache;
            }
        }
        state
    }
}

type ChangeRequest = (SleepChange, oneshot::Sender<Result<(), RequestError>>);

/// The handle through which callers reach the [`SleepController`].
pub struct SleepHandle(mpsc::UnboundedSender<ChangeRequest>);

impl SleepHandle {
    pub async fn change(&self, change: SleepChange) -> Result<(), RequestError> {
        let (done, outcome) = oneshot::channel();
        let _ = self.0.send((change, done));
        outcome.await.unwrap_or_else(|_| Err(RequestError::Unavailable("the server is stopping".into())))
    }
}

/// The task that closes the admission gate, and moves every replica from one sleep state to the next.
pub struct SleepController {
    requests: mpsc::UnboundedReceiver<ChangeRequest>,
    replicas: Vec<mpsc::UnboundedSender<SleepCommand>>,
    state: SleepState,
    gate: AdmissionGate,
    health: HealthWatch,
    metrics: Arc<Metrics>,
}

impl SleepController {
    /// Returns the controller, the callers' handle, and the receiver of commands for each replica's supervisor.
    pub fn new(
        replicas: usize,
        gate: AdmissionGate,
        health: HealthWatch,
        metrics: Arc<Metrics>,
    ) -> (Self, SleepHandle, Vec<SleepCommands>) {
        let (replicas, commands) = (0..replicas).map(|_| mpsc::unbounded_channel()).unzip();
        let (sleep, requests) = mpsc::unbounded_channel();
        (
            Self { requests, replicas, state: SleepState::default(), gate, health, metrics },
            SleepHandle(sleep),
            commands,
        )
    }

    /// Makes the changes that callers ask for, until the handle is dropped.
    pub async fn run(mut self) {
        while let Some((change, done)) = self.requests.recv().await {
            let _ = done.send(self.move_to(change.applied_to(self.state)).await);
        }
    }

    async fn move_to(&mut self, wanted: SleepState) -> Result<(), RequestError> {
        if wanted == self.state {
            return Ok(());
        }
        let began = Instant::now();
        if self.state == SleepState::default() {
            self.health.send_modify(|health| health.wakefulness = Wakefulness::FallingAsleep);
            self.gate.close().await;
        }
        if let Err(Outage { cause, .. }) = self.command_replicas(wanted).await {
            // The replica that failed has lost its weights, and the others must not hold on to their cards.
            let dropped = SleepChange::Sleep(Weights::Dropped).applied_to(wanted);
            let _ = self.command_replicas(dropped).await;
            self.record(dropped);
            tracing::error!("Cannot wake: {cause}");
            return Err(RequestError::Failed(format!(
                "the server cannot wake, and is still asleep: {cause}"
            )));
        }
        self.record(wanted);
        tracing::info!("{} after {:.2} s", describe(wanted), began.elapsed().as_secs_f64());
        Ok(())
    }

    fn record(&mut self, state: SleepState) {
        let is_awake = state == SleepState::default();
        self.state = state;
        if is_awake {
            self.gate.open();
        }
        for metrics in self.metrics.dp_ranks.iter() {
            metrics.set_sleep_state(state);
        }
        let wakefulness = if is_awake { Wakefulness::Awake } else { Wakefulness::Asleep };
        self.health.send_modify(|health| health.wakefulness = wakefulness);
    }

    /// Tells every replica to reach `wanted`. As in serving, a replica whose host is away is no failure, unless all are
    /// away.
    async fn command_replicas(&self, wanted: SleepState) -> Result<(), Outage> {
        let outcomes = self.replicas.iter().map(async |replica| {
            let (done, outcome) = oneshot::channel();
            let _ = replica.send(SleepCommand { wanted, done });
            let stopping =
                |_| Outage { cause: "the server is stopping".into(), kind: OutageKind::RankFailed };
            outcome.await.map_err(stopping)?
        });
        let outcomes = join_all(outcomes).await;
        let has_one = outcomes.iter().any(Result::is_ok);
        let matters = |outage: &Outage| !(has_one && outage.kind == OutageKind::HostStillAway);
        match outcomes.into_iter().filter_map(Result::err).find(matters) {
            Some(outage) => Err(outage),
            None => Ok(()),
        }
    }
}

fn describe(state: SleepState) -> &'static str {
    match state.weights() {
        Weights::OnDevice if state.frees_cache => "Asleep with the weights in place",
        Weights::OnDevice => "Awake",
        Weights::OnHost => "Asleep with the weights on the host",
        Weights::Dropped => "Asleep without the weights",
    }
}
