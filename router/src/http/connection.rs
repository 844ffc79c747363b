//! Accepts connections within the limits of descriptors and memory, and ends those whose client keeps the server waiting.
//!
//! A few connections past the limits are served once and briefly. A probe is then answered, and anything else gets a 429.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::ConnectInfo;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tower::ServiceExt;

use super::socket::{CONNECTION_BYTES, Head, Socket};
use crate::budget::{Budget, Hold};

/// A whole body, or a pause in reading the answer, may take this many client timeouts.
pub const WHOLE_TIMEOUTS: u32 = 10;
const MAX_HEADER_BYTES: usize = 64 << 10;
const LINGER: Duration = Duration::from_secs(5);
const SURPLUS_CONNECTIONS: usize = 32;
/// A surplus connection has this long to send its request, and as long to read the answer.
const SURPLUS_PATIENCE: Duration = Duration::from_millis(500);

pub struct ConnectionLimits {
    /// How many descriptors all connections together may have.
    pub descriptors: usize,
    pub budget: Arc<Budget>,
    pub client_timeout: Duration,
}

/// A request has this if its connection is past the limits.
#[derive(Clone)]
pub struct Surplus;

struct Connection {
    stream: TcpStream,
    peer: SocketAddr,
    /// A surplus connection has none.
    hold: Option<Hold>,
}

impl ConnectionLimits {
    /// Connections that do nothing cannot make memory tight.
    pub fn most_connections(&self) -> usize {
        self.descriptors
            .saturating_sub(SURPLUS_CONNECTIONS)
            .min(self.budget.capacity() / 3 / CONNECTION_BYTES)
            .max(1)
    }
}

/// Serves until `closing` resolves, and then until the open requests have been answered.
pub async fn serve(
    mut listener: TcpListener,
    routes: Router,
    limits: ConnectionLimits,
    closing: impl Future,
) {
    let (close, mut closing) = (watch::Sender::new(()), pin!(closing));
    let [usual, surplus] =
        [limits.most_connections(), SURPLUS_CONNECTIONS].map(|count| Arc::new(Semaphore::new(count)));
    let limits = Arc::new(limits);
    loop {
        let accept = async {
            let (stream, peer) = Listener::accept(&mut listener).await;
            let admitted = Arc::clone(&usual)
                .try_acquire_owned()
                .ok()
                .zip(limits.budget.account().hold(CONNECTION_BYTES).ok());
            let (place, hold) = match admitted {
                Some((place, hold)) => (Some(place), Some(hold)),
                None => (Arc::clone(&surplus).acquire_owned().await.ok(), None),
            };
            (Connection { stream, peer, hold }, place)
        };
        let (connection, place) = tokio::select! {
            accepted = accept => accepted,
            _ = &mut closing => break,
        };
        let (routes, limits, close) = (routes.clone(), Arc::clone(&limits), close.subscribe());
        tokio::spawn(async move {
            connection.converse(routes, &limits, close).await;
            drop(place);
        });
    }
    drop(listener);
    close.send_replace(());
    close.closed().await;
}

impl Connection {
    async fn converse(mut self, routes: Router, limits: &ConnectionLimits, mut close: watch::Receiver<()>) {
        // Tokens are small writes, and none should wait for the next.
        let _ = self.stream.set_nodelay(true);
        let (is_surplus, head) = (self.hold.is_none(), Arc::<Head>::default());
        let (reading, writing, linger) = match is_surplus {
            true => (SURPLUS_PATIENCE, SURPLUS_PATIENCE, SURPLUS_PATIENCE / 10),
            false => (limits.client_timeout, limits.client_timeout * WHOLE_TIMEOUTS, LINGER),
        };
        let service = service_fn(|mut request: hyper::Request<_>| {
            request.extensions_mut().insert(ConnectInfo(self.peer));
            if is_surplus {
                request.extensions_mut().insert(Surplus);
            }
            head.end();
            let (answer, head) = (routes.clone().oneshot(request), Arc::clone(&head));
            async move {
                let Ok(response) = answer.await;
                head.begin();
                Ok::<_, Infallible>(response)
            }
        });
        {
            let hold = self.hold.unwrap_or_default();
            let socket = Socket::new(&mut self.stream, &limits.budget, hold, &head, writing);
            let mut http = http1::Builder::new();
            // That timeout also runs while a connection is idle between requests.
            http.timer(TokioTimer::new())
                .header_read_timeout(reading)
                .max_buf_size(MAX_HEADER_BYTES)
                .keep_alive(!is_surplus);
            let mut connection = pin!(http.serve_connection(TokioIo::new(socket), service));
            tokio::select! {
                _ = connection.as_mut() => {}
                _ = close.changed() => {
                    connection.as_mut().graceful_shutdown();
                    let _ = connection.await;
                    return;
                }
            }
        }
        drop(close);
        // Closing on a client that is still sending would reset the connection before it had read its refusal.
        let _ = self.stream.shutdown().await;
        let _ = timeout(linger, tokio::io::copy(&mut self.stream, &mut tokio::io::sink())).await;
    }
}
