//! One worker process on this machine: this same program, started again. Its standard input
//! is one end of a socket pair, so there is no path for anyone else to connect to, or to clean up.

use std::io;
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use command_fds::{CommandFdExt, FdMapping};
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use hyper_util::rt::TokioIo;
use pypto_common::Refusal;
use pypto_proto::load_event::Event;
use pypto_proto::worker_client::WorkerClient;
use pypto_proto::{
    Description, Invitation, LoadEvent, LoadRequest, MAX_MESSAGE_BYTES, Progress, Step, StepResult,
};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use super::cann_log;
use super::meeting::Meeting;
use super::replica::Seat;

/// Where a worker finds its group's memory. It has no name, so no way of dying leaves it behind.
pub const SHARED_MEMORY_PATH: &str = "/proc/self/fd/3";
const SHARED_MEMORY_FD: i32 = 3;
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// A process that is stuck in a driver may not even die.
const KILL_GRACE: Duration = Duration::from_secs(5);
/// Another process may have inherited the worker's output, and keep it open.
const OUTPUT_GRACE: Duration = Duration::from_millis(200);

pub struct Rank {
    child: Child,
    /// A worker exits when its connection closes. This keeps it open, so that any exit is a fault.
    pub channel: Channel,
    last_lines: oneshot::Receiver<Vec<String>>,
}

/// A loaded rank's connection.
pub struct Link {
    pub steps: mpsc::UnboundedSender<Step>,
    pub results: BoxStream<'static, Result<StepResult, Status>>,
    pub channel: Channel,
}

impl Rank {
    pub fn spawn(seat: &Seat, shared_memory: &OwnedFd) -> Result<Self> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let channel = channel_over(ours)?;
        let (output, last_lines) = super::output::capture(Arc::clone(&seat.log))?;
        // The image that is running, even if the file has been replaced since.
        let mut command = Command::new("/proc/self/exe");
        crate::systemd::VARIABLES.iter().for_each(|variable| _ = command.env_remove(variable));
        let child = command
            .arg0("pypto-serving")
            .args(["worker", "--rank", &seat.number.to_string()])
            .envs(seat.cann_log.iter().map(|folder| (cann_log::VARIABLE, folder)))
            .stdin(OwnedFd::from(theirs))
            .stdout(output.try_clone()?)
            .stderr(output)
            .fd_mappings(vec![FdMapping {
                parent_fd: shared_memory.try_clone()?,
                child_fd: SHARED_MEMORY_FD,
            }])?
            .kill_on_drop(true)
            .spawn()?;
        Ok(Self { child, channel, last_lines })
    }

    pub fn pid(&self) -> Option<u32> {
        self.child.id()
    }

    pub async fn exited(&mut self) -> io::Result<ExitStatus> {
        self.child.wait().await
    }

    /// A worker holds nothing that needs saving, so this does not wait for its step. Returns its last lines.
    pub async fn kill(&mut self) -> Vec<String> {
        let _ = timeout(KILL_GRACE, self.child.kill()).await;
        if self.last_lines.is_terminated() {
            return Vec::new();
        }
        timeout(OUTPUT_GRACE, &mut self.last_lines).await.ok().and_then(Result::ok).unwrap_or_default()
    }
}

/// A channel that never reconnects.
fn channel_over(socket: std::os::unix::net::UnixStream) -> io::Result<Channel> {
    socket.set_nonblocking(true)?;
    let mut socket = Some(TokioIo::new(UnixStream::from_std(socket)?));
    let connect =
        move |_| std::future::ready(socket.take().ok_or(io::Error::from(io::ErrorKind::NotConnected)));
    Ok(Endpoint::from_static("http://worker").connect_with_connector_lazy(tower::service_fn(connect)))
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
pub async fn silence(channel: Channel, limit: Duration) {
    let mut client = HealthClient::new(channel);
    while timeout(limit, client.check(HealthCheckRequest::default())).await.is_ok() {
        sleep(HEARTBEAT_INTERVAL).await;
    }
}

pub async fn advancing<T>(limit: Duration, next: impl Future<Output = T>) -> Result<T> {
    timeout(limit, next)
        .await
        .map_err(|_| anyhow!("start-up made no progress for {limit:?}; --init-timeout raises the limit"))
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

    /// A load of 163 shards that each take `seconds`, under a limit of ten minutes.
    async fn load_at(seconds: u64) -> Result<()> {
        let events = (0..163)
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
