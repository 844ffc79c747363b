//! A client's socket, which is charged for the request head that it buffers and gives up on a client that stops reading.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep};

use crate::budget::{Budget, Hold};

/// This allows for a connection's task and its two buffers.
pub const CONNECTION_BYTES: usize = 32 << 10;
/// hyper enlarges its buffer whenever a read fills it. Reads of this size never do.
const READ_BYTES: usize = (8 << 10) - 1;
/// While memory is tight, a client that has read nothing for this long gives way.
const PATIENCE_WHEN_TIGHT: Duration = Duration::from_secs(5);

/// How much has been read of the next request's head. It has no count while a handler accounts for what is read.
#[derive(Default)]
pub struct Head(AtomicUsize);

impl Head {
    const IN_BODY: usize = usize::MAX;

    pub fn end(&self) {
        self.0.store(Self::IN_BODY, Ordering::Relaxed);
    }

    pub fn begin(&self) {
        self.0.store(0, Ordering::Relaxed);
    }

    /// Returns the size of the buffer that the head has outgrown the usual one for, or 0.
    fn add(&self, read: usize) -> usize {
        let bytes = self.0.load(Ordering::Relaxed).saturating_add(read);
        self.0.store(bytes, Ordering::Relaxed);
        if bytes > READ_BYTES && bytes != Self::IN_BODY { bytes.next_power_of_two() } else { 0 }
    }
}

pub struct Socket<'a> {
    stream: &'a mut TcpStream,
    budget: &'a Budget,
    hold: Hold,
    head: &'a Head,
    /// The longest that a write may wait for the client to make room.
    patience: Duration,
    /// When the client stopped reading, and the timer for the next look at it.
    stalled: Option<(Instant, Pin<Box<Sleep>>)>,
}

impl<'a> Socket<'a> {
    pub fn new(
        stream: &'a mut TcpStream,
        budget: &'a Budget,
        hold: Hold,
        head: &'a Head,
        patience: Duration,
    ) -> Self {
        Self { stream, budget, hold, head, patience, stalled: None }
    }
}

impl AsyncRead for Socket<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let mut part = ReadBuf::new(buffer.initialize_unfilled_to(buffer.remaining().min(READ_BYTES)));
        ready!(Pin::new(&mut self.stream).poll_read(context, &mut part))?;
        let read = part.filled().len();
        buffer.advance(read);
        let needed = CONNECTION_BYTES + self.head.add(read);
        Poll::Ready(self.hold.grow_to(needed).map_err(io::Error::other))
    }
}

impl AsyncWrite for Socket<'_> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        if written.is_ready() {
            self.stalled = None;
            return written;
        }
        let (patience, budget) = (self.patience, self.budget);
        let interval = patience.min(PATIENCE_WHEN_TIGHT);
        let (since, timer) = self.stalled.get_or_insert_with(|| (Instant::now(), Box::pin(sleep(interval))));
        loop {
            ready!(timer.as_mut().poll(context));
            if since.elapsed() >= patience || budget.is_tight() {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            timer.as_mut().reset(Instant::now() + interval);
        }
    }

    /// With this, hyper queues an answer's own bytes, and makes no copy that no account would hold.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
