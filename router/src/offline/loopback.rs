//! Serves the HTTP API to one client in this process, such as the terminal chat.
//!
//! The server listens on a free loopback port, and a random API key keeps the host's other users out.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use pypto_common::refuse;
use tokio::net::TcpListener;

use crate::http::{self, ApiSettings, AppState, ConnectionLimits, Keys};
use crate::launch::{Fallback, Launch, Settings};
use crate::monitoring::health::{Health, Phase};
use crate::monitoring::metrics::Metrics;
use crate::runtime::block_on;

const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);
/// The file descriptors that connections may take. The one client needs only a few.
const CONNECTION_DESCRIPTORS: usize = 128;

/// A blocking function that is given the server's address and its API key.
pub type LoopbackClient = Box<dyn FnOnce(SocketAddr, String) -> Result<()> + Send>;

/// Loads the model, and serves it until `client` returns.
pub fn with_loopback_server(settings: Settings, client: LoopbackClient) -> Result<()> {
    let health = Health::watch(settings.ranks.devices());
    let metrics = Arc::new(Metrics::new("pypto", "", settings.ranks.dp_ranks()));
    let key = format!("{:032x}", rand::random::<u128>());
    let api_settings = ApiSettings {
        model: settings.source.names(),
        always_include_usage: false,
        keys: Keys::new(std::slice::from_ref(&key), None),
        root_path: None,
        allowed_origins: Vec::new(),
        allowed_hosts: None,
        client_timeout: CLIENT_TIMEOUT,
        memory_mib: None,
        log_requests: false,
        otlp: None,
        commit: "",
    };
    let app = AppState::new(api_settings, health.clone(), Arc::clone(&metrics));
    let limits = ConnectionLimits {
        descriptors: CONNECTION_DESCRIPTORS,
        budget: Arc::clone(app.budget()),
        client_timeout: CLIENT_TIMEOUT,
        https: None,
    };
    block_on(async {
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot listen on a loopback port")?;
        let address = listener.local_addr()?;
        // The sender lives until the client has returned, and the server closes when it is dropped.
        let (_close, closing) = tokio::sync::oneshot::channel::<()>();
        let routes = http::router(Arc::clone(&app), &settings);
        tokio::spawn(http::serve(listener, routes, Arc::clone(&app.calls), limits, closing));

        let mut launch = Launch::begin(settings, Fallback::Checkpoint, health.clone(), metrics);
        let Some(service) = launch.loaded().await else { return launch.ended().await };
        if let Some(model) = &service.preprocessor.pooling {
            launch.stop().await?;
            refuse!("cannot chat: {}", model.config.refusal());
        }
        app.set_service(service);
        health.send_modify(|health| health.phase = Phase::Open);
        let outcome = tokio::task::spawn_blocking(move || client(address, key)).await;
        launch.stop().await.and(outcome?)
    })
}
