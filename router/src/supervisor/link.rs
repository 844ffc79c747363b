//! The calls to one rank: its load, its step stream and its heartbeat.

use std::ops::ControlFlow;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use pypto_common::Refusal;
use pypto_proto::load_event::Event;
use pypto_proto::worker_client::WorkerClient;
use pypto_proto::{
    Description, Invitation, LoadEvent, LoadRequest, MAX_MESSAGE_BYTES, Progress, Step, StepResult,
};
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Channel;
use tonic::{Code, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use super::meeting::Meeting;
use super::running_time::within;

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// A rank that has left a health check unanswered for this long is taken to be frozen, and loses its requests.
const LATE_HEARTBEAT: Duration = Duration::from_secs(1);

/// A loaded rank's connection.
pub struct Link {
    pub steps: mpsc::UnboundedSender<Step>,
    pub results: BoxStream<'static, Result<StepResult, Status>>,
    pub channel: Channel,
}

impl Link {
    /// Loads the model, and opens the step stream. `limit` is for each sign of progress.
    pub async fn load(
        rank: usize,
        channel: Channel,
        request: LoadRequest,
        limit: Duration,
        meeting: &Meeting,
        report: impl Fn(Progress),
    ) -> Result<(Self, Description)> {
        let mut client = WorkerClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let mut events = advancing(limit, client.load(request)).await?.map_err(from_status)?.into_inner();
        let description = loop {
            match follow_load(&mut events, limit, &report).await? {
                ControlFlow::Break(description) => break description,
                // This wait needs no limit, since the ranks that it is for each have theirs.
                ControlFlow::Continue(brought) => {
                    let invitation = Invitation { root_info: meeting.attend(brought.root_info).await };
                    advancing(limit, client.meet(invitation)).await?.map_err(from_status)?;
                }
            }
        };
        let (steps, outbox) = mpsc::unbounded_channel();
        let (outbox, tap) = crate::profile::tap(rank, UnboundedReceiverStream::new(outbox));
        let results = advancing(limit, client.run(outbox)).await?.map_err(from_status)?;
        Ok((Self { steps, results: tap.results(results.into_inner()).boxed(), channel }, description))
    }
}

/// Until the load ends, or waits for the other ranks.
async fn follow_load(
    mut events: impl Stream<Item = Result<LoadEvent, Status>> + Unpin,
    limit: Duration,
    report: impl Fn(Progress),
) -> Result<ControlFlow<Description, Invitation>> {
    loop {
        let message = advancing(limit, events.next()).await?.transpose().map_err(from_status)?;
        match message.and_then(|message| message.event).context("its load ended without a result")? {
            Event::Progress(progress) => report(progress),
            Event::Ready(description) => return Ok(ControlFlow::Break(description)),
            Event::Waiting(brought) => return Ok(ControlFlow::Continue(brought)),
        }
    }
}

/// Returns once the worker has left a health check unanswered for `limit`. A worker answers from a
/// thread that does no computing, so only one that is frozen whole fails this.
/// `late` is told when an answer becomes late, and when it has come after all.
pub async fn silence(channel: Channel, limit: Duration, late: impl Fn(bool)) {
    let mut client = HealthClient::new(channel);
    loop {
        let mut answer = pin!(client.check(HealthCheckRequest::default()));
        if within(LATE_HEARTBEAT.min(limit), &mut answer).await.is_none() {
            late(true);
            if within(limit.saturating_sub(LATE_HEARTBEAT), answer).await.is_none() {
                return;
            }
            late(false);
        }
        sleep(HEARTBEAT_INTERVAL).await;
    }
}

async fn advancing<T>(limit: Duration, next: impl Future<Output = T>) -> Result<T> {
    within(limit, next)
        .await
        .with_context(|| format!("start-up made no progress for {limit:?}; --init-timeout raises the limit"))
}

pub fn from_status(status: Status) -> anyhow::Error {
    match status.code() {
        Code::InvalidArgument => Refusal(status.message().into()).into(),
        _ => anyhow!("{}", status.message()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A load of 5 shards that each take `seconds`, under a limit of ten minutes.
    async fn load_at(seconds: u64) -> Result<()> {
        let events = (0..5)
            .map(|_| Event::Progress(Progress::default()))
            .chain([Event::Ready(Description::default())]);
        let events = futures_util::stream::iter(events).then(async |event| {
            sleep(Duration::from_secs(seconds)).await;
            Ok(LoadEvent { event: Some(event) })
        });
        follow_load(Box::pin(events), Duration::from_secs(600), |_| ()).await.map(drop)
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_load_that_keeps_advancing_is_no_timeout() {
        assert!(load_at(599).await.is_ok());
        assert!(load_at(601).await.unwrap_err().to_string().contains("--init-timeout"));
    }
}
