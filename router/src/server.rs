//! The server's life: listen, load, serve, drain.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::serve::ListenerExt;
use pypto_common::OrRefuse;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

use crate::http::Api;
use crate::launch::{Sampling, Service, Settings, Signals, Supervisor, block_on, launch};
use crate::metrics::Metrics;

/// The least time that clients get to read their last bytes.
const FAREWELL: Duration = Duration::from_millis(500);

pub struct ServerSettings {
    pub host: String,
    pub port: u16,
    pub model_name: String,
    pub metrics_prefix: String,
    pub always_include_usage: bool,
    pub drain_timeout: Duration,
}

/// Serves until a signal asks for a stop, or the worker fails.
pub fn serve(settings: Settings, server: ServerSettings) -> Result<()> {
    block_on(async {
        let (began, mut signals) = (Instant::now(), Signals::listen()?);
        let listener = listen(&server.host, server.port).await?;
        let metrics = Arc::new(Metrics::new(&server.metrics_prefix, &server.model_name));
        let api = Api::new(server.model_name, server.always_include_usage, Arc::clone(&metrics));
        let (close, closing) = oneshot::channel::<()>();
        // Tokens are small writes, and none should wait for the next.
        let listener = listener.tap_io(|connection| _ = connection.set_nodelay(true));
        let http = axum::serve(listener, Arc::clone(&api).routes())
            .with_graceful_shutdown(async { _ = closing.await });
        let http = tokio::spawn(http.into_future());

        let (service, mut supervisor) = tokio::select! {
            launched = launch(settings, Sampling::FromCheckpoint, metrics) => launched?,
            signal = signals.next() => {
                tracing::info!("Stopping on {signal}");
                return Ok(());
            }
        };
        api.set_service(Ok(Arc::clone(&service)));
        tracing::info!("Application startup complete in {:.2} s", began.elapsed().as_secs_f64());

        let (outcome, deadline) = tokio::select! {
            outcome = supervisor.ended() => (outcome, Instant::now()),
            signal = signals.next() => {
                tracing::info!("Stopping on {signal}; open requests have {:?} to finish", server.drain_timeout);
                api.set_service(Err("the server is stopping".into()));
                drain(&service, &mut supervisor, &mut signals, Instant::now() + server.drain_timeout).await
            }
        };
        if let Err(error) = &outcome {
            api.set_service(Err(format!("{error:#}")));
        }
        drop(close);
        tokio::select! {
            _ = http => {}
            _ = signals.next() => {}
            () = sleep_until(deadline.max(Instant::now() + FAREWELL)) => {}
        }
        outcome
    })
}

async fn listen(host: &str, port: u16) -> Result<TcpListener> {
    let bound = TcpListener::bind((host.trim_matches(['[', ']']), port)).await;
    // A busy port may be free on the next try. Any other failure is the setting's fault.
    let busy = bound.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse);
    let bound = bound.with_context(|| format!("cannot listen on --host {host} --port {port}"));
    let listener = if busy { bound? } else { bound.or_refuse()? };

    let address = listener.local_addr()?;
    tracing::info!("Listening on http://{address}");
    if !address.ip().is_loopback() {
        tracing::warn!("There is no API key, so anyone who can reach {address} can use the model");
    }
    Ok(listener)
}

/// Lets open requests finish, until `deadline` or a second signal. Returns the deadline that is left.
async fn drain(
    service: &Service,
    supervisor: &mut Supervisor,
    signals: &mut Signals,
    deadline: Instant,
) -> (Result<()>, Instant) {
    service.engine.drain();
    tokio::select! {
        outcome = supervisor.ended() => return (outcome, deadline),
        _ = signals.next() => {}
        () = sleep_until(deadline) => {}
    }
    (supervisor.stop().await, Instant::now())
}
