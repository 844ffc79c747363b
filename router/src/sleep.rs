//! Sleep and wake, for the server as a whole. One change is made at a time, and it is carried through even if its
//! caller hangs up.

use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join_all;
use pypto_proto::Residence;
use pypto_proto::residence::Weights;
use tokio::sync::{mpsc, oneshot};

use crate::engine::{Door, Outage, OutageKind};
use crate::error::RequestError;
use crate::health::{Board, Wakefulness};
use crate::metrics::Metrics;
use crate::supervisor::{Order, Orders};

#[derive(Clone, Copy, Debug)]
pub enum Change {
    /// Frees the cache, and takes the weights at least this far.
    Sleep(Weights),
    Wake {
        weights: bool,
        cache: bool,
    },
}

impl Change {
    fn applied_to(self, mut residence: Residence) -> Residence {
        match self {
            Self::Sleep(weights) => {
                residence.set_weights(weights.max(residence.weights()));
                residence.frees_cache = true;
            }
            Self::Wake { weights, cache } => {
                residence.set_weights(if weights { Weights::OnDevice } else { residence.weights() });
                residence.frees_cache &= !cache;
            }
        }
        residence
    }
}

type Call = (Change, oneshot::Sender<Result<(), RequestError>>);

/// How callers reach the [`Keeper`].
pub struct Sleep(mpsc::UnboundedSender<Call>);

impl Sleep {
    pub async fn change(&self, change: Change) -> Result<(), RequestError> {
        let (done, outcome) = oneshot::channel();
        let _ = self.0.send((change, done));
        outcome.await.unwrap_or_else(|_| Err(RequestError::Unavailable("the server is stopping".into())))
    }
}

pub struct Keeper {
    calls: mpsc::UnboundedReceiver<Call>,
    replicas: Vec<mpsc::UnboundedSender<Order>>,
    residence: Residence,
    door: Door,
    board: Board,
    metrics: Arc<Metrics>,
}

impl Keeper {
    /// Also returns each replica's orders.
    pub fn new(
        replicas: usize,
        door: Door,
        board: Board,
        metrics: Arc<Metrics>,
    ) -> (Self, Sleep, Vec<Orders>) {
        let (replicas, orders) = (0..replicas).map(|_| mpsc::unbounded_channel()).unzip();
        let (sleep, calls) = mpsc::unbounded_channel();
        (
            Self { calls, replicas, residence: Residence::default(), door, board, metrics },
            Sleep(sleep),
            orders,
        )
    }

    /// Returns when nobody can call any more.
    pub async fn run(mut self) {
        while let Some((change, done)) = self.calls.recv().await {
            let _ = done.send(self.reach(change.applied_to(self.residence)).await);
        }
    }

    async fn reach(&mut self, wanted: Residence) -> Result<(), RequestError> {
        if wanted == self.residence {
            return Ok(());
        }
        let began = Instant::now();
        if self.residence == Residence::default() {
            self.board.send_modify(|health| health.wakefulness = Wakefulness::Falling);
            self.door.close().await;
        }
        if let Err(Outage { cause, .. }) = self.order(wanted).await {
            // The replica that failed has lost its weights, and the others must not hold on to their cards.
            let dropped = Change::Sleep(Weights::Dropped).applied_to(wanted);
            let _ = self.order(dropped).await;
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

    fn record(&mut self, residence: Residence) {
        let is_awake = residence == Residence::default();
        self.residence = residence;
        if is_awake {
            self.door.open();
        }
        self.metrics.lanes.iter().for_each(|metrics| metrics.set_residence(residence));
        let state = if is_awake { Wakefulness::Awake } else { Wakefulness::Asleep };
        self.board.send_modify(|health| health.wakefulness = state);
    }

    /// As when it serves, the server does without replicas whose hosts are away, unless all are.
    async fn order(&self, wanted: Residence) -> Result<(), Outage> {
        let outcomes = self.replicas.iter().map(async |replica| {
            let (done, outcome) = oneshot::channel();
            let _ = replica.send(Order { wanted, done });
            let stopping =
                |_| Outage { cause: "the server is stopping".into(), kind: OutageKind::RankFailed };
            outcome.await.map_err(stopping)?
        });
        let outcomes = join_all(outcomes).await;
        let has_one = outcomes.iter().any(Result::is_ok);
        let matters = |outage: &Outage| !(has_one && outage.kind == OutageKind::HostStillAway);
        outcomes.into_iter().filter_map(Result::err).find(matters).map_or(Ok(()), Err)
    }
}

fn describe(residence: Residence) -> &'static str {
    match residence.weights() {
        Weights::OnDevice if residence.frees_cache => "Asleep with the weights in place",
        Weights::OnDevice => "Awake",
        Weights::OnHost => "Asleep with the weights on the host",
        Weights::Dropped => "Asleep without the weights",
    }
}
