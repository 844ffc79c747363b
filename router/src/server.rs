//! The server's lifecycle: it listens, loads the model, serves and drains.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use pypto_common::OrRefuse;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

use crate::budget::allocator::return_freed_memory;
use crate::http::{self, ApiSettings, AppState, ConnectionLimits, Https};
use crate::launch::{Fallback, Launch, Settings};
use crate::monitoring::health::{Health, HealthWatch, Phase};
use crate::monitoring::metrics::Metrics;
use crate::monitoring::{grpc_health, systemd};
use crate::profile;
use crate::runtime::{Signals, block_on};

/// The least time that clients get to read their last bytes.
const MIN_FLUSH_TIME: Duration = Duration::from_millis(500);
/// Connections may not take these file descriptors, which are kept for logs, adapters and restarts of ranks.
const SPARE_DESCRIPTORS: usize = 64;
const SPARE_DESCRIPTORS_PER_RANK: usize = 16;

pub struct ServerSettings {
    pub host: String,
    pub port: u16,
    pub grpc_port: Option<u16>,
    pub https: Option<Https>,
    pub api: ApiSettings,
    pub metrics_prefix: String,
    pub drain_timeout: Duration,
}

/// Serves until a signal asks for a stop, or the restart budget is spent.
pub fn serve(mut settings: Settings, server: ServerSettings) -> Result<()> {
    settings.lora.base_names = Some(server.api.model.clone());
    let spare = SPARE_DESCRIPTORS + SPARE_DESCRIPTORS_PER_RANK * settings.ranks.devices().len();
    let descriptors = raise_descriptor_limit()?.saturating_sub(spare + grpc_health::MAX_CONNECTIONS);
    block_on(async {
        let mut signals = Signals::listen()?;
        let health = Health::watch(settings.ranks.devices());
        let metrics =
            Metrics::new(&server.metrics_prefix, &server.api.model.listed, settings.ranks.dp_ranks());
        let metrics = Arc::new(metrics.with_ranks(&server.metrics_prefix, health.clone()));
        let has_key = server.api.keys.has_api_key();
        let client_timeout = server.api.client_timeout;
        let app = AppState::new(server.api, health.clone(), Arc::clone(&metrics));

        let listener = listen(&server.host, "--port", server.port).await?;
        let address = listener.local_addr()?;
        if let Some(port) = server.grpc_port {
            let listener = listen(&server.host, "--grpc-port", port).await?;
            tracing::info!("gRPC health on {}", listener.local_addr()?);
            in_background("gRPC health has stopped", grpc_health::serve(listener, health.clone()));
        }
        let watched = Arc::clone(&app);
        let alive = move || {
            let service = watched.loaded_service().cloned();
            async {
                if let Some(service) = service {
                    service.engine.ping().await;
                }
            }
        };
        in_background("Cannot notify systemd", systemd::notify(health.clone(), alive));
        let scheme = if server.https.is_some() { "https" } else { "http" };
        tracing::info!("Listening on {scheme}://{address}");
        if !address.ip().is_loopback() && !has_key {
            tracing::warn!(
                "There is no API key, so anyone who can reach {address} can use the model; --api-key sets one"
            );
        }
        let (close, closing) = oneshot::channel::<()>();
        let limits = ConnectionLimits {
            descriptors,
            budget: Arc::clone(app.budget()),
            client_timeout,
            https: server.https,
        };
        if limits.max_connections() < settings.engine.max_queued {
            tracing::warn!(
                "Connections past {} will get a 429; raise the limit on open files or --request-memory-mib",
                limits.max_connections()
            );
        }
        tokio::spawn(Arc::clone(&app.calls).report_floods());
        tokio::spawn(return_freed_memory(Arc::clone(app.budget())));
        let routes = http::router(Arc::clone(&app), &settings);
        let http = tokio::spawn(http::serve(listener, routes, Arc::clone(&app.calls), limits, closing));

        let launch = Launch::begin(settings, Fallback::Checkpoint, health.clone(), metrics);
        let (outcome, deadline) = run(launch, &app, &health, &mut signals, server.drain_timeout).await;
        drop(close);
        tokio::select! {
            _ = http => {}
            _ = signals.next() => {}
            () = sleep_until(deadline.max(Instant::now() + MIN_FLUSH_TIME)) => {}
        }
        app.calls.flush().await;
        let traced = profile::stop().await;
        outcome.and(traced.map(drop))
    })
}

/// Returns once the ranks have gone, with the time until which clients may go on reading.
async fn run(
    mut launch: Launch,
    app: &AppState,
    health: &HealthWatch,
    signals: &mut Signals,
    drain_timeout: Duration,
) -> (Result<()>, Instant) {
    let began = Instant::now();
    let enter = |phase| health.send_modify(|health| health.phase = phase);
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
    app.set_service(Arc::clone(&service));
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

/// Raises the limit on open files, and returns the new limit. With the usual limit of 1024, connections would be
/// refused long before the queue was full.
fn raise_descriptor_limit() -> Result<usize> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let is_raised = setrlimit(Resource::RLIMIT_NOFILE, hard, hard).is_ok();
    Ok(if is_raised { hard } else { soft } as usize)
}
