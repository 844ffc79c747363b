//! The server's life: listen, load, serve, drain.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use pypto_common::{OrRefuse, refuse};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

use crate::budget::return_freed_memory;
use crate::health::{Board, Health, Phase};
use crate::http::{self, Api, ApiSettings, ConnectionLimits};
use crate::launch::{Fallback, Launch, Settings, Signals, block_on};
use crate::metrics::Metrics;
use crate::{probes, profile, systemd};

/// The least time that clients get to read their last bytes.
const FAREWELL: Duration = Duration::from_millis(500);
/// Connections cannot have these descriptors, which are for logs, adapters and starting ranks again.
const SPARE_DESCRIPTORS: usize = 64;
const SPARE_DESCRIPTORS_PER_RANK: usize = 16;

pub struct ServerSettings {
    pub host: String,
    pub port: u16,
    pub grpc_port: Option<u16>,
    pub api: ApiSettings,
    pub metrics_prefix: String,
    pub drain_timeout: Duration,
}

/// Serves until a signal asks for a stop, or the restart budget is spent.
pub fn serve(mut settings: Settings, server: ServerSettings) -> Result<()> {
    settings.lora.base_names = Some(server.api.model.clone());
    if server.port != 0 && server.grpc_port == Some(server.port) {
        refuse!("--grpc-port and --port are both {}", server.port);
    }
    let spare = SPARE_DESCRIPTORS + SPARE_DESCRIPTORS_PER_RANK * settings.ranks.devices().len();
    let descriptors = raise_descriptor_limit()?.saturating_sub(spare + probes::MOST_CONNECTIONS);
    block_on(async {
        let (mut signals, board) = (Signals::listen()?, Health::board(settings.ranks.devices()));
        let metrics =
            Metrics::new(&server.metrics_prefix, &server.api.model.listed, settings.ranks.lane_count());
        let metrics = Arc::new(metrics.with_ranks(&server.metrics_prefix, board.clone()));
        let (has_key, client_timeout) = (server.api.key.is_some(), server.api.client_timeout);
        let api = Api::new(server.api, board.clone(), Arc::clone(&metrics));

        let listener = listen(&server.host, "--port", server.port).await?;
        let address = listener.local_addr()?;
        if let Some(port) = server.grpc_port {
            let listener = listen(&server.host, "--grpc-port", port).await?;
            tracing::info!("gRPC health on {}", listener.local_addr()?);
            in_background("gRPC health has stopped", probes::serve(listener, board.clone()));
        }
        let watched = Arc::clone(&api);
        let alive = move || {
            let service = watched.loaded_service().cloned();
            async {
                if let Some(service) = service {
                    service.engine.ping().await;
                }
            }
        };
        in_background("Cannot notify systemd", systemd::notify(board.clone(), alive));
        tracing::info!("Listening on http://{address}");
        if !address.ip().is_loopback() && !has_key {
            tracing::warn!(
                "There is no API key, so anyone who can reach {address} can use the model; --api-key sets one"
            );
        }
        let (close, closing) = oneshot::channel::<()>();
        let limits = ConnectionLimits { descriptors, budget: Arc::clone(api.budget()), client_timeout };
        if limits.most_connections() < settings.engine.max_queued {
            tracing::warn!(
                "Connections past {} will get a 429; raise the limit on open files or --request-memory-mib",
                limits.most_connections()
            );
        }
        tokio::spawn(return_freed_memory(Arc::clone(api.budget())));
        let http = tokio::spawn(http::serve(listener, Arc::clone(&api).routes(&settings), limits, closing));

        let launch = Launch::begin(settings, Fallback::Checkpoint, board.clone(), metrics);
        let (outcome, deadline) = run(launch, &api, &board, &mut signals, server.drain_timeout).await;
        drop(close);
        tokio::select! {
            _ = http => {}
            _ = signals.next() => {}
            () = sleep_until(deadline.max(Instant::now() + FAREWELL)) => {}
        }
        let traced = profile::stop().await;
        outcome.and(traced.map(drop))
    })
}

/// Returns once the ranks have gone, with the time until which clients may go on reading.
async fn run(
    mut launch: Launch,
    api: &Api,
    board: &Board,
    signals: &mut Signals,
    drain_timeout: Duration,
) -> (Result<()>, Instant) {
    let began = Instant::now();
    let enter = |phase| board.send_modify(|health| health.phase = phase);
    // A signal to the whole group may also kill a rank that has only just started. The signal comes first.
    let service = tokio::select! {
        biased;
        signal = signals.next() => {
            tracing::info!("Stopping on {signal}");
            enter(Phase::Stopping);
            let _ = launch.stop().await;
            return (Ok(()), began);
        }
        service = launch.loaded() => service,
    };
    let Some(service) = service else { return (launch.ended().await, began) };
    api.set_service(Arc::clone(&service));
    enter(Phase::Open);
    tracing::info!("Application startup complete in {:.2} s", began.elapsed().as_secs_f64());

    let signal = tokio::select! {
        outcome = launch.ended() => return (outcome, began),
        signal = signals.next() => signal,
    };
    enter(Phase::Stopping);
    tracing::info!("Stopping on {signal}; open requests have {drain_timeout:?} to finish");
    service.engine.drain();
    let deadline = Instant::now() + drain_timeout;
    tokio::select! {
        outcome = launch.ended() => return (outcome, deadline),
        _ = signals.next() => {}
        () = sleep_until(deadline) => {}
    }
    (launch.stop().await, began)
}

async fn listen(host: &str, flag: &str, port: u16) -> Result<TcpListener> {
    let bound = TcpListener::bind((host.trim_matches(['[', ']']), port)).await;
    // A busy port may be free on the next try. Any other failure is the setting's fault.
    let busy = bound.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse);
    let bound = bound.with_context(|| format!("cannot listen on --host {host} {flag} {port}"));
    if busy { bound } else { bound.or_refuse() }
}

fn in_background(on_failure: &'static str, work: impl Future<Output = Result<()>> + Send + 'static) {
    tokio::spawn(async move { work.await.inspect_err(|error| tracing::warn!("{on_failure}: {error:#}")) });
}

/// Returns the new limit. With the usual one of 1024, connections would be refused long before the queue was full.
fn raise_descriptor_limit() -> Result<usize> {
    let (usual, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most).map_or(usual, |()| most) as usize)
}
