//! Accepts connections within the limits of descriptors and memory, and ends those whose client keeps the server
//! waiting.
//!
//! A few surplus connections, past the limits, are served once and briefly. A health probe is then answered, and
//! anything else gets a 429.

use std::convert::Infallible;
use std::io;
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

use super::call_log::{Unreadable, record_unreadable};
use super::https::{Https, TLS_BYTES};
use super::socket::{CONNECTION_BYTES, HeadCounter, Socket, Stream};
use crate::budget::{Budget, Reservation};
use crate::monitoring::calls::CallLog;

/// A whole body, or a pause in reading the answer, may take this many client timeouts.
pub const WHOLE_TIMEOUTS: u32 = 10;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// How long a closed connection goes on reading what its client still sends.
const LINGER: Duration = Duration::from_secs(5);
const SURPLUS_CONNECTIONS: usize = 32;
/// A surplus connection has this long to send its request, and as long to read the answer.
const SURPLUS_TIMEOUT: Duration = Duration::from_millis(500);

pub struct ConnectionLimits {
    /// The most file descriptors that all connections together may have.
    pub descriptors: usize,
    pub budget: Arc<Budget>,
    pub client_timeout: Duration,
    /// With this, every connection must speak TLS.
    pub https: Option<Https>,
}

/// The extension that marks a request whose connection is past the limits.
#[derive(Clone)]
pub struct Surplus;

struct Connection {
    stream: TcpStream,
    peer: SocketAddr,
    /// The connection's share of the memory budget. A surplus connection has no share.
    reservation: Option<Reservation>,
}

impl ConnectionLimits {
    /// Returns the limit on connections, which is low enough that idle connections cannot make memory tight.
    pub fn max_connections(&self) -> usize {
        self.descriptors
            .saturating_sub(SURPLUS_CONNECTIONS)
            .min(self.budget.capacity() / 3 / self.connection_bytes())
            .max(1)
    }

    fn connection_bytes(&self) -> usize {
        CONNECTION_BYTES + self.https.as_ref().map_or(0, |_| TLS_BYTES)
    }
}

/// Serves until `closing` resolves, and then until the open requests have been answered.
pub async fn serve(
    mut listener: TcpListener,
    routes: Router,
    calls: Arc<CallLog>,
    limits: ConnectionLimits,
    closing: impl Future,
) {
    let close = watch::Sender::new(());
    let mut closing = pin!(closing);
    let [regular, surplus] =
        [limits.max_connections(), SURPLUS_CONNECTIONS].map(|count| Arc::new(Semaphore::new(count)));
    let limits = Arc::new(limits);
    loop {
        let accept = async {
            let (stream, peer) = Listener::accept(&mut listener).await;
            let admitted = Arc::clone(&regular)
                .try_acquire_owned()
                .ok()
                .zip(limits.budget.account().reserve(limits.connection_bytes()).ok());
            let (permit, reservation) = match admitted {
                Some((permit, reservation)) => (Some(permit), Some(reservation)),
                None => (Arc::clone(&surplus).acquire_owned().await.ok(), None),
            };
            (Connection { stream, peer, reservation }, permit)
        };
        let (connection, permit) = tokio::select! {
            accepted = accept => accepted,
            _ = &mut closing => break,
        };
        let routes = routes.clone();
        let calls = Arc::clone(&calls);
        let limits = Arc::clone(&limits);
        let close = close.subscribe();
        tokio::spawn(async move {
            connection.serve(routes, &calls, &limits, close).await;
            drop(permit);
        });
    }
    drop(listener);
    close.send_replace(());
    close.closed().await;
}

impl Connection {
    async fn serve(
        self,
        routes: Router,
        calls: &Arc<CallLog>,
        limits: &ConnectionLimits,
        mut close: watch::Receiver<()>,
    ) {
        // Tokens are small writes, and none should wait for the next.
        let _ = self.stream.set_nodelay(true);
        let is_surplus = self.reservation.is_none();
        let head = Arc::<HeadCounter>::default();
        let (reading, writing, linger) = if is_surplus {
            (SURPLUS_TIMEOUT, SURPLUS_TIMEOUT, SURPLUS_TIMEOUT / 10)
        } else {
            (limits.client_timeout, limits.client_timeout * WHOLE_TIMEOUTS, LINGER)
        };
        let mut stream: Box<dyn Stream> = match &limits.https {
            None => Box::new(self.stream),
            Some(https) => tokio::select! {
                shaken = timeout(reading, https.accept(self.stream)) => match shaken.map_err(io::Error::from).flatten() {
                    Ok(stream) => stream,
                    Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                        return record_unreadable(calls, self.peer, Unreadable::Handshake, error);
                    }
                    // A probe that only connects is no call.
                    Err(error) => return tracing::debug!("No TLS handshake with {}: {error}", self.peer),
                },
                _ = close.changed() => return,
            },
        };
        let service = service_fn(|mut request: hyper::Request<_>| {
            request.extensions_mut().insert(ConnectInfo(self.peer));
            if is_surplus {
                request.extensions_mut().insert(Surplus);
            }
            head.end();
            let answer = routes.clone().oneshot(request);
            let head = Arc::clone(&head);
            async move {
                let Ok(response) = answer.await;
                head.begin();
                Ok::<_, Infallible>(response)
            }
        });
        {
            let reservation = self.reservation.unwrap_or_default();
            let socket = Socket::new(
                &mut *stream,
                &limits.budget,
                reservation,
                limits.connection_bytes(),
                &head,
                writing,
            );
            let mut http = http1::Builder::new();
            // The timeout for headers also runs while a connection is idle between requests.
            http.timer(TokioTimer::new())
                .header_read_timeout(reading)
                .max_buf_size(MAX_HEADER_BYTES)
                .keep_alive(!is_surplus);
            let mut connection = pin!(http.serve_connection(TokioIo::new(socket), service));
            tokio::select! {
                served = connection.as_mut() => if let Some(error) = served.err().filter(hyper::Error::is_parse) {
                    let what = if error.is_parse_too_large() { Unreadable::LargeHead } else { Unreadable::MalformedHead };
                    record_unreadable(calls, self.peer, what, error);
                },
                _ = close.changed() => {
                    connection.as_mut().graceful_shutdown();
                    let _ = connection.await;
                    return;
                }
            }
        }
        drop(close);
        // Closing on a client that is still sending would reset the connection before it had read its refusal.
        let drain = async {
            let _ = stream.shutdown().await;
            tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
        };
        let _ = timeout(linger, drain).await;
    }
}
