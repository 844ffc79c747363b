//! One worker process on this machine: this same program, started again. Its standard input
//! is one end of a socket pair, so there is no path for anyone else to connect to, or to clean up.

use std::io::{self, PipeWriter};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use command_fds::{CommandFdExt, FdMapping};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::time::timeout;
use tonic::transport::{Channel, Endpoint};

use super::cann_log;

/// Where a worker finds its group's memory. It has no name, so no way of dying leaves it behind.
pub const SHARED_MEMORY_PATH: &str = "/proc/self/fd/3";
const SHARED_MEMORY_FD: i32 = 3;
/// A process that is stuck in a driver may not even die.
const KILL_GRACE: Duration = Duration::from_secs(5);

pub struct Process {
    child: Child,
    pub pid: u32,
    /// A worker exits when its connection closes. This keeps it open, so that any exit is a fault.
    pub channel: Channel,
}

impl Process {
    pub fn spawn(
        rank: usize,
        output: PipeWriter,
        cann_log: Option<&Path>,
        shared_memory: Option<&OwnedFd>,
    ) -> Result<Self> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let channel = channel_over(UnixStream::from_std(ours)?, |endpoint| endpoint);
        // The image that is running, even if the file has been replaced since.
        let mut command = Command::new("/proc/self/exe");
        crate::systemd::VARIABLES.iter().for_each(|variable| _ = command.env_remove(variable));
        if let Some(memory) = shared_memory {
            command.fd_mappings(vec![FdMapping {
                parent_fd: memory.try_clone()?,
                child_fd: SHARED_MEMORY_FD,
            }])?;
        }
        let child = command
            .arg0("pypto-serving")
            .args(["worker", "--rank", &rank.to_string()])
            .envs(cann_log.map(|folder| (cann_log::VARIABLE, folder)))
            .stdin(OwnedFd::from(theirs))
            .stdout(output.try_clone()?)
            .stderr(output)
            .kill_on_drop(true)
            .spawn()?;
        Ok(Self { pid: child.id().expect("it has not been waited for"), child, channel })
    }

    /// Waits for its end, and says how that came.
    pub async fn ended(&mut self) -> String {
        match self.child.wait().await {
            Ok(status) => format!("exited ({status})"),
            Err(error) => format!("cannot be waited for ({error})"),
        }
    }

    /// A worker holds nothing that needs saving, so this does not wait for its step.
    pub async fn kill(&mut self) {
        let _ = timeout(KILL_GRACE, self.child.kill()).await;
    }
}

/// A channel that never reconnects: a worker that has lost its connection has lost its model too.
pub fn channel_over(
    socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    tune: impl FnOnce(Endpoint) -> Endpoint,
) -> Channel {
    let mut socket = Some(TokioIo::new(socket));
    let connect =
        move |_| std::future::ready(socket.take().ok_or(io::Error::from(io::ErrorKind::NotConnected)));
    tune(Endpoint::from_static("http://worker")).connect_with_connector_lazy(tower::service_fn(connect))
}
