//! A worker process on this machine: this same program, started again and dialled over a Unix socket.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use pypto_common::Refusal;
use pypto_proto::load_event::Event;
use pypto_proto::worker_client::WorkerClient;
use pypto_proto::{Description, LoadRequest, MAX_MESSAGE_BYTES};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStdin, Command};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::engine::StepLink;
use crate::progress::{Progress, Unit};

/// A dying process closes its socket a moment before it has an exit status.
const EXIT_GRACE: Duration = Duration::from_millis(200);
/// A process that is stuck in a driver may not even die.
const KILL_GRACE: Duration = Duration::from_secs(5);
/// A socket's whole path must fit in about 100 bytes.
const MAX_TEMP_DIR_BYTES: usize = 60;

pub struct Worker {
    child: Child,
    /// The worker exits when this closes, however the router ends.
    _lifeline: Option<ChildStdin>,
    client: WorkerClient<Channel>,
    init_timeout: Duration,
}

impl Worker {
    pub async fn spawn(init_timeout: Duration) -> Result<Self> {
        // The folder goes as soon as the connection is made, so a killed server leaves nothing behind.
        let folder = private_folder().context("cannot make a folder for the worker's socket")?;
        let socket = folder.path().join("rank-0");
        let mut child = Command::new(running_image()?)
            .arg0("pypto-serving")
            .args(["worker".as_ref(), "--socket".as_ref(), socket.as_os_str()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .context("cannot start a worker")?;

        let mut greeting = BufReader::new(child.stdout.take().context("the worker has no output")?).lines();
        let connect = async {
            ensure!(greeting.next_line().await?.is_some(), "it exited before it listened");
            Ok(WorkerClient::connect(format!("unix:{}", socket.display())).await?)
        };
        let client = advancing(init_timeout, connect).await.flatten().context("rank 0 did not start")?;
        let client = client.max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok(Self { _lifeline: child.stdin.take(), child, client, init_timeout })
    }

    pub async fn load(&mut self, request: LoadRequest) -> Result<Description> {
        match self.follow_load(request).await {
            Err(cause) if !cause.is::<Refusal>() => Err(self.explain(cause).await),
            outcome => outcome,
        }
    }

    async fn follow_load(&mut self, request: LoadRequest) -> Result<Description> {
        let call = advancing(self.init_timeout, self.client.load(request)).await?;
        let mut events = call.map_err(from_status)?.into_inner();
        let mut progress = Progress::new("Loading weights", Unit::Bytes);
        loop {
            let message = advancing(self.init_timeout, events.message()).await?.map_err(from_status)?;
            match message.and_then(|message| message.event).context("its load ended without a result")? {
                Event::Progress(bytes) => progress.set(bytes.done_bytes, bytes.total_bytes),
                Event::Note(note) => tracing::info!("{note}"),
                Event::Ready(description) => return Ok(description),
            }
        }
    }

    pub async fn open_steps(&mut self) -> Result<StepLink> {
        let (steps, outbox) = mpsc::unbounded_channel();
        let call =
            advancing(self.init_timeout, self.client.run(UnboundedReceiverStream::new(outbox))).await?;
        Ok(StepLink { steps, results: call.map_err(from_status).context("rank 0 failed")?.into_inner() })
    }

    /// Names the rank in a failure. If the process has died, that says more than a broken stream.
    pub async fn explain(&mut self, cause: anyhow::Error) -> anyhow::Error {
        match timeout(EXIT_GRACE, self.child.wait()).await {
            Ok(Ok(status)) => anyhow!("rank 0 exited ({status})"),
            _ => cause.context("rank 0 failed"),
        }
    }

    /// A worker holds nothing that needs saving, so this does not wait for its step.
    pub async fn kill(mut self) {
        let _ = timeout(KILL_GRACE, self.child.kill()).await;
    }
}

/// The program as it was when it started, even if the file has been replaced since.
fn running_image() -> std::io::Result<PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}

fn private_folder() -> std::io::Result<TempDir> {
    let mut builder = tempfile::Builder::new();
    builder.prefix("pypto-serving-").permissions(Permissions::from_mode(0o700));
    let usual = std::env::temp_dir();
    let fits = usual.to_str().is_some_and(|path| path.len() <= MAX_TEMP_DIR_BYTES);
    if fits { builder.tempdir_in(usual) } else { builder.tempdir_in("/tmp") }
}

async fn advancing<T>(limit: Duration, next: impl Future<Output = T>) -> Result<T> {
    timeout(limit, next)
        .await
        .map_err(|_| anyhow!("start-up made no progress for {limit:?}; --init-timeout raises the limit"))
}

fn from_status(status: Status) -> anyhow::Error {
    match status.code() {
        Code::InvalidArgument => Refusal(status.message().into()).into(),
        _ => anyhow!("{}", status.message()),
    }
}
