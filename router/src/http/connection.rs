//! Accepts connections, and ends those whose client keeps the server waiting.

use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{Sleep, sleep, timeout};

/// A whole body, or a pause in reading the answer, may take this many client timeouts.
pub const WHOLE_TIMEOUTS: u32 = 10;
const MAX_HEADER_BYTES: usize = 64 << 10;
const LINGER: Duration = Duration::from_secs(5);

/// Serves until `closing` resolves, and then until the open requests have been answered.
pub async fn serve(
    mut listener: TcpListener,
    routes: Router,
    client_timeout: Duration,
    closing: impl Future,
) {
    let (close, mut closing) = (watch::Sender::new(()), pin!(closing));
    loop {
        let stream = tokio::select! {
            (stream, _) = Listener::accept(&mut listener) => stream,
            _ = &mut closing => break,
        };
        tokio::spawn(converse(stream, routes.clone(), client_timeout, close.subscribe()));
    }
    drop(listener);
    close.send_replace(());
    close.closed().await;
}

async fn converse(
    mut stream: TcpStream,
    routes: Router,
    client_timeout: Duration,
    mut close: watch::Receiver<()>,
) {
    // Tokens are small writes, and none should wait for the next.
    let _ = stream.set_nodelay(true);
    {
        let io = TokioIo::new(Impatient {
            stream: &mut stream,
            limit: client_timeout * WHOLE_TIMEOUTS,
            stalled: None,
        });
        let mut http = http1::Builder::new();
        // That timeout also runs while a connection is idle between requests.
        http.timer(TokioTimer::new()).header_read_timeout(client_timeout).max_buf_size(MAX_HEADER_BYTES);
        let mut connection = pin!(http.serve_connection(io, TowerToHyperService::new(routes)));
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
    let _ = stream.shutdown().await;
    let _ = timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
}

/// Fails a write that the client has made no room for within `limit`.
struct Impatient<'a> {
    stream: &'a mut TcpStream,
    limit: Duration,
    stalled: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for Impatient<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Impatient<'_> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let (written, limit) = (Pin::new(&mut self.stream).poll_write(context, bytes), self.limit);
        if written.is_ready() {
            self.stalled = None;
            return written;
        }
        ready!(self.stalled.get_or_insert_with(|| Box::pin(sleep(limit))).as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
