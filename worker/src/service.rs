//! The worker process: a gRPC server on the main thread, and one thread that drives the device.
//!
//! The router decides when a worker ends. The worker ignores SIGINT and SIGTERM, which often go to the
//! whole process group while requests are still draining. If the router is killed, so is the worker.

use std::ffi::CString;
use std::io;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread;

use anyhow::{Context, Result, anyhow, bail};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use pypto_common::Refusal;
use pypto_grammar::Vocabulary;
use pypto_proto::load_event::Event;
use pypto_proto::residence::Weights;
use pypto_proto::worker_server::{Worker, WorkerServer};
use pypto_proto::{
    ABSENT_RANK, Invitation, LoadEvent, LoadRequest, MAX_MESSAGE_BYTES, Met, Step, StepResult,
};
use tokio::net::UnixStream;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};
use tonic_health::ServingStatus;
use tonic_health::server::{HealthReporter, health_reporter};

use crate::executor::Executor;
use crate::{startup, stopwatch};

/// Twice a main thread's, which is where the vendor's libraries are usually called from.
const DEVICE_STACK_BYTES: usize = 16 << 20;

/// Serves the router, whose connection is standard input, until it hangs up.
pub fn run(rank: u32) -> Result<()> {
    SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]).thread_block()?;
    prctl::set_name(&CString::new(format!("pypto-rank-{rank}"))?)?;
    // This reaches even a worker that is stopped. The lifeline covers a router that has gone already.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    thread::Builder::new().name("lifeline".into()).spawn(|| {
        while poll(&mut [PollFd::new(io::stdin().as_fd(), PollFlags::empty())], PollTimeout::NONE).is_err() {}
        std::process::exit(0);
    })?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (health, health_service) = health_reporter();
    runtime.block_on(health.set_service_status("", ServingStatus::NotServing));
    let (calls, inbox) = mpsc::channel();
    let handle = runtime.handle().clone();
    thread::Builder::new()
        .name("device".into())
        .stack_size(DEVICE_STACK_BYTES)
        .spawn(move || drive(&inbox, &health, &handle))?;

    runtime.block_on(async {
        let connection = std::os::unix::net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        connection.local_addr().context("a worker is started by the router, not by hand")?;
        connection.set_nonblocking(true)?;
        let incoming = tokio_stream::once(UnixStream::from_std(connection)).chain(tokio_stream::pending());
        tonic::transport::Server::builder()
            .add_service(health_service)
            .add_service(WorkerServer::new(Service { calls }).max_decoding_message_size(MAX_MESSAGE_BYTES))
            .serve_with_incoming(incoming)
            .await?;
        Ok(())
    })
}

type Replies<T> = UnboundedSender<Result<T, Status>>;

enum Call {
    Load(Box<LoadRequest>, Replies<LoadEvent>),
    Meet(Invitation),
    Step(Box<Step>, Replies<StepResult>),
}

/// The device thread. A reply that cannot be sent means that the router has gone, and so will we.
fn drive(calls: &mpsc::Receiver<Call>, health: &HealthReporter, runtime: &tokio::runtime::Handle) {
    let set_health = |status| runtime.block_on(health.set_service_status("", status));
    let mut executor: Option<Box<dyn Executor>> = None;
    let vocabulary = Arc::<Vocabulary>::default();
    for call in calls {
        match call {
            Call::Load(request, replies) => {
                let report = |event| drop(replies.send(Ok(LoadEvent { event: Some(event) })));
                let meet = |root_info| {
                    report(Event::Waiting(Invitation { root_info }));
                    let Call::Meet(invitation) = calls.recv()? else {
                        bail!("the router broke off a meeting")
                    };
                    Ok(invitation.root_info)
                };
                match attempt(|| {
                    startup::start(
                        &request,
                        Arc::clone(&vocabulary),
                        &|progress| report(Event::Progress(progress)),
                        &meet,
                    )
                }) {
                    Ok((loaded, description)) => {
                        executor = Some(loaded);
                        set_health(ServingStatus::Serving);
                        report(Event::Ready(description));
                    }
                    Err(status) => drop(replies.send(Err(status))),
                }
            }
            Call::Meet(_) => tracing::warn!("The router ended a wait that had not begun"),
            Call::Step(mut step, replies) => {
                let tokens = std::mem::take(&mut step.vocabulary);
                if !tokens.is_empty() {
                    vocabulary.provide(|| Ok(tokens));
                }
                let is_last = step.residence.is_some_and(|residence| residence.weights() == Weights::Dropped);
                let result = attempt(|| {
                    stopwatch::run_step(executor.as_deref_mut().context("no model is loaded")?, *step)
                });
                executor.take_if(|_| is_last && result.is_ok());
                // The reply goes first, since giving back a card that has failed may hang.
                let has_failed = result.is_err();
                drop(replies.send(result));
                if has_failed {
                    set_health(ServingStatus::NotServing);
                    executor = None;
                }
            }
        }
    }
}

/// Turns an error or a panic into the status that the router gets.
fn attempt<T>(work: impl FnOnce() -> Result<T>) -> Result<T, Status> {
    let error = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error,
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            anyhow!("panic: {}", text.unwrap_or("no message"))
        }
    };
    let message = format!("{error:#}");
    if let Some(pypto_kernels::Error::Absent { rank }) = error.downcast_ref() {
        let mut status = Status::deadline_exceeded(message);
        if let Some(rank) = rank {
            status.metadata_mut().insert(ABSENT_RANK, (*rank).into());
        }
        return Err(status);
    }
    Err(if error.is::<Refusal>() { Status::invalid_argument(message) } else { Status::internal(message) })
}

struct Service {
    calls: mpsc::Sender<Call>,
}

#[tonic::async_trait]
impl Worker for Service {
    type LoadStream = UnboundedReceiverStream<Result<LoadEvent, Status>>;
    type RunStream = UnboundedReceiverStream<Result<StepResult, Status>>;

    async fn load(&self, request: Request<LoadRequest>) -> Result<Response<Self::LoadStream>, Status> {
        let (replies, events) = unbounded_channel();
        let call = Call::Load(request.into_inner().into(), replies);
        self.calls.send(call).map_err(|_| Status::internal("the device thread has ended"))?;
        Ok(Response::new(events.into()))
    }

    async fn meet(&self, request: Request<Invitation>) -> Result<Response<Met>, Status> {
        let call = Call::Meet(request.into_inner());
        self.calls.send(call).map_err(|_| Status::internal("the device thread has ended"))?;
        Ok(Response::new(Met {}))
    }

    async fn run(&self, request: Request<Streaming<Step>>) -> Result<Response<Self::RunStream>, Status> {
        let (replies, results) = unbounded_channel();
        let (mut steps, calls) = (request.into_inner(), self.calls.clone());
        tracing::info!("Worker entering busy loop");
        tokio::spawn(async move {
            while let Ok(Some(step)) = steps.message().await
                && calls.send(Call::Step(step.into(), replies.clone())).is_ok()
            {}
        });
        Ok(Response::new(results.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_with_its_message() {
        let page = std::hint::black_box(7);
        assert_eq!(attempt::<()>(|| panic!("page {page}")).unwrap_err().message(), "panic: page 7");
        assert_eq!(attempt::<()>(|| panic!("plain")).unwrap_err().message(), "panic: plain");
    }
}
