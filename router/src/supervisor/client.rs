//! The gRPC calls to one rank: its load, its step stream and its heartbeat.

use std::ops::ControlFlow;
use std::pin::pin;
use std::time::Duration;

use anyhow::anyhow;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use pypto_proto::load_event::Event;
use pypto_proto::worker_client::WorkerClient;
use pypto_proto::{
    Description, DeviceLog, LoadEvent, LoadRequest, MAX_MESSAGE_BYTES, Progress, RootInfo, Step, StepResult,
};
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use super::fault::Fault;
use super::rendezvous::Rendezvous;
use super::running_time::within;

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// A rank that has left a health check unanswered for this long is taken to be frozen, and loses its requests.
const LATE_HEARTBEAT: Duration = Duration::from_secs(1);

/// The connection to a rank that has loaded.
pub struct RankClient {
    pub steps: mpsc::UnboundedSender<Step>,
    pub results: BoxStream<'static, Result<StepResult, Status>>,
    pub channel: Channel,
}

/// One rank's load, as the router follows it.
pub struct RankLoad<'a> {
    /// The rank's number among all ranks.
    pub number: usize,
    /// The rank's number within its replica.
    pub local_rank: usize,
    /// The longest wait for each sign of progress.
    pub init_timeout: Duration,
    pub rendezvous: &'a Rendezvous,
    pub on_progress: &'a (dyn Fn(Progress) + Sync),
    /// This is filled in as soon as the worker names its device's log, so that a failed load can point to it.
    pub device_log: &'a mut Option<DeviceLog>,
}

impl RankLoad<'_> {
    /// Has the worker load the model and warm up, and then opens the step stream.
    pub async fn run(
        mut self,
        channel: Channel,
        request: LoadRequest,
    ) -> Result<(RankClient, Description), Fault> {
        let mut client = WorkerClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let mut events = self.await_reply(client.load(request)).await?.into_inner();
        let description = loop {
            match self.follow(&mut events).await? {
                ControlFlow::Break(description) => break description,
                ControlFlow::Continue(brought) => {
                    // This wait needs no limit, since the loads that it waits for each have theirs.
                    let root_info = self.rendezvous.wait(brought).await;
                    self.await_reply(client.rendezvous(root_info)).await?;
                }
            }
        };
        let (steps, outbox) = mpsc::unbounded_channel();
        let (outbox, tap) = crate::profile::tap(self.number, UnboundedReceiverStream::new(outbox));
        let results = self.await_reply(client.run(outbox)).await?.into_inner();
        Ok((RankClient { steps, results: tap.results(results).boxed(), channel }, description))
    }

    /// Takes events until the load ends or waits at a rendezvous.
    async fn follow(
        &mut self,
        mut events: impl Stream<Item = Result<LoadEvent, Status>> + Unpin,
    ) -> Result<ControlFlow<Description, RootInfo>, Fault> {
        loop {
            let message = self.await_reply(async { events.next().await.transpose() }).await?;
            match message.and_then(|message| message.event) {
                Some(Event::Progress(progress)) => (self.on_progress)(progress),
                Some(Event::DeviceLog(log)) => *self.device_log = Some(log),
                Some(Event::Rendezvous(brought)) => return Ok(ControlFlow::Continue(brought)),
                Some(Event::Ready(description)) => return Ok(ControlFlow::Break(description)),
                None => return Err(Fault::new(self.local_rank, anyhow!("its load ended without a result"))),
            }
        }
    }

    async fn await_reply<T>(&self, reply: impl Future<Output = Result<T, Status>>) -> Result<T, Fault> {
        let limit = self.init_timeout;
        match within(limit, reply).await {
            Some(reply) => reply.map_err(|status| Fault::in_load(self.local_rank, &status)),
            None => Err(Fault::new(
                self.local_rank,
                anyhow!("start-up made no progress for {limit:?}; --init-timeout raises the limit"),
            )),
        }
    }
}

/// Returns once the worker has left a health check unanswered for `limit`. A worker answers from a
/// thread that does no computing, so only one that is frozen whole fails this.
/// `set_late` is told when an answer becomes late, and when it has come after all.
pub async fn heartbeat_lost(channel: Channel, limit: Duration, set_late: impl Fn(bool)) {
    let mut client = HealthClient::new(channel);
    loop {
        let mut answer = pin!(client.check(HealthCheckRequest::default()));
        if within(LATE_HEARTBEAT.min(limit), &mut answer).await.is_none() {
            set_late(true);
            if within(limit.saturating_sub(LATE_HEARTBEAT), answer).await.is_none() {
                return;
            }
            set_late(false);
        }
        sleep(HEARTBEAT_INTERVAL).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Follows a load of five shards that each take `seconds`, under a limit of ten minutes.
    async fn load_at(seconds: u64) -> Result<(), Fault> {
        let events = (0..5)
            .map(|_| Event::Progress(Progress::default()))
            .chain([Event::Ready(Description::default())]);
        let events = futures_util::stream::iter(events).then(async |event| {
            sleep(Duration::from_secs(seconds)).await;
            Ok(LoadEvent { event: Some(event) })
        });
        let mut load = RankLoad {
            number: 0,
            local_rank: 0,
            init_timeout: Duration::from_secs(600),
            rendezvous: &Rendezvous::new(1),
            on_progress: &|_| (),
            device_log: &mut None,
        };
        load.follow(Box::pin(events)).await.map(drop)
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_load_that_keeps_advancing_is_no_timeout() {
        assert!(load_at(599).await.is_ok());
        assert!(load_at(601).await.unwrap_err().cause.to_string().contains("--init-timeout"));
    }
}
