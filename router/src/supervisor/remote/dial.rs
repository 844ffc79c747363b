//! How a router reaches a listener, and holds the rank that it has claimed there.

use std::fmt;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow, bail};
use futures_util::StreamExt;
use pypto_common::{OrRefuse, Refusal, refuse};
use pypto_proto::claim_event::Event;
use pypto_proto::host_client::HostClient;
use pypto_proto::{ClaimEvent, ClaimRequest, Hello, Placement, ProcessStarted};
use tokio::io::AsyncBufReadExt;
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use super::tls::{self, TlsFiles};
use super::{HANDSHAKE_TIMEOUT, PING_INTERVAL, PING_TIMEOUT, version};
use crate::supervisor::local::output::Transcript;
use crate::supervisor::local::process::channel_over;

const NOT_STARTED: &str = "it has not started its process";

/// A listener's `HOST:PORT`. The host is what the worker's certificate must name, and is looked up anew for each try.
#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    host: ServerName<'static>,
    port: u16,
}

impl Address {
    /// Resolves the name on a thread of its own. A name server that is away would otherwise tie up the few threads
    /// that tokenize requests.
    async fn look_up(&self) -> Result<Vec<SocketAddr>> {
        let name = (self.host.to_str().into_owned(), self.port);
        let (answer, found) = oneshot::channel();
        std::thread::Builder::new()
            .name("look-up".into())
            .spawn(move || answer.send(name.to_socket_addrs()))?;
        Ok(found.await??.collect())
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(host, port): (&str, &str)| {
            let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
            let host = bracketed.or(Some(host).filter(|host| !host.contains(':')))?;
            let port = port.parse().ok().filter(|&port| port > 0)?;
            Some(Self { host: host.to_owned().try_into().ok()?, port })
        };
        text.trim()
            .rsplit_once(':')
            .and_then(parse)
            .ok_or("expected HOST:PORT, as in npu1:9000 or [::1]:9000")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.host.to_str() {
            host if host.contains(':') => write!(out, "[{host}]:{}", self.port),
            host => write!(out, "{host}:{}", self.port),
        }
    }
}

/// The listeners that a router uses in place of processes of its own.
#[derive(Clone, Debug)]
pub struct RemoteWorkers {
    /// The address of each rank's listener.
    pub addresses: Vec<Address>,
    tls: TlsFiles,
    version: String,
    /// Whether all the listeners have cards, and what has decided that: a flag, or the first of them to answer.
    on_cards: Arc<OnceLock<(bool, String)>>,
}

/// A listener that has the right version and device, and is free.
pub struct Greeted {
    pub channel: Channel,
    pub placement: Placement,
}

impl RemoteWorkers {
    pub fn new(addresses: Vec<Address>, tls: TlsFiles, build: &str) -> Result<Self> {
        tls.client().or_refuse()?;
        Ok(Self { addresses, tls, version: version(build), on_cards: Arc::default() })
    }

    /// From now on, refuses listeners on the other back end, and names `flag` as the reason.
    pub fn require(&self, on_cards: bool, flag: &str) {
        self.on_cards.get_or_init(|| (on_cards, flag.into()));
    }

    /// Connects to the listener of `rank`. The error is a [`Refusal`] if waiting will not help.
    pub async fn greet(&self, rank: usize) -> Result<Greeted> {
        let greeted = timeout(HANDSHAKE_TIMEOUT, self.connect(&self.addresses[rank])).await;
        let greeted = greeted.map_err(|_| anyhow!("no answer in {HANDSHAKE_TIMEOUT:?}"))??;
        let has_card = greeted.placement.card.is_some();
        let backend = if has_card { "npu" } else { "cpu" };
        let (on_cards, reason) =
            self.on_cards.get_or_init(|| (has_card, format!("the {backend} of {}", self.addresses[rank])));
        if has_card != *on_cards {
            refuse!("it was started with --backend {backend}, which cannot go with {reason}");
        }
        Ok(greeted)
    }

    async fn connect(&self, address: &Address) -> Result<Greeted> {
        let connector = TlsConnector::from(self.tls.client()?);
        let socket = TcpStream::connect(&address.look_up().await?[..]).await?;
        socket.set_nodelay(true)?;
        let explain =
            |error: io::Error| tls::rejection(&error).map_or(error.into(), |why| anyhow!(Refusal::new(why)));
        let mut socket = connector.connect(address.host.clone(), socket).await.map_err(explain)?;
        // The listener's verdict on our certificate comes after the handshake, and gRPC would garble it.
        socket.fill_buf().await.map_err(explain)?;

        let channel = channel_over(socket, |endpoint| {
            endpoint
                .http2_keep_alive_interval(PING_INTERVAL)
                .keep_alive_timeout(PING_TIMEOUT)
                .keep_alive_while_idle(true)
        });
        match HostClient::new(channel.clone()).greet(Hello { version: self.version.clone() }).await {
            Ok(placement) => Ok(Greeted { channel, placement: placement.into_inner() }),
            Err(status) if status.code() == Code::FailedPrecondition => refuse!("{}", status.message()),
            Err(status) => bail!(cause(&status)),
        }
    }
}

/// A hold on a rank's process on another host. The process is killed when the claim is dropped.
pub struct Claim {
    event_task: JoinHandle<ClaimEnd>,
    end: Option<ClaimEnd>,
}

enum ClaimEnd {
    Exited(String),
    Lost(String),
}

impl Claim {
    pub async fn make(
        channel: Channel,
        rank: usize,
        transcript: Transcript,
    ) -> Result<(Self, ProcessStarted)> {
        let begin = async {
            let request = ClaimRequest { rank: rank as u32 };
            let mut events = HostClient::new(channel).claim(request).await?.into_inner();
            loop {
                match events.message().await?.and_then(|message| message.event) {
                    Some(Event::Started(started)) => return Ok((started, events)),
                    Some(Event::Line(line)) => transcript.write(&line),
                    _ => return Err(Status::internal(NOT_STARTED)),
                }
            }
        };
        let begun = timeout(HANDSHAKE_TIMEOUT, begin).await.map_err(|_| anyhow!(NOT_STARTED))?;
        let (started, events) = begun.map_err(|status| anyhow!(cause(&status)))?;
        Ok((Self { event_task: tokio::spawn(follow(events, transcript)), end: None }, started))
    }

    /// Waits for the end of the process or the connection, and says how it ended.
    pub async fn ended(&mut self) -> String {
        if self.end.is_none() {
            self.end =
                Some((&mut self.event_task).await.unwrap_or_else(|error| ClaimEnd::Lost(error.to_string())));
        }
        match self.end.as_ref().expect("it has just been set") {
            ClaimEnd::Exited(how) => how.clone(),
            ClaimEnd::Lost(why) => format!("was lost ({why})"),
        }
    }

    pub fn is_lost(&self) -> bool {
        matches!(self.end, Some(ClaimEnd::Lost(_)))
    }

    pub fn release(&self) {
        self.event_task.abort();
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.release();
    }
}

async fn follow(mut events: Streaming<ClaimEvent>, transcript: Transcript) -> ClaimEnd {
    loop {
        match events.next().await {
            Some(Ok(ClaimEvent { event: Some(Event::Line(line)) })) => transcript.write(&line),
            Some(Ok(ClaimEvent { event: Some(Event::Exited(how)) })) => return ClaimEnd::Exited(how),
            Some(Ok(_)) => {}
            Some(Err(status)) => return ClaimEnd::Lost(cause(&status)),
            None => return ClaimEnd::Lost("its worker hung up".into()),
        }
    }
}

/// Returns the error beneath a broken connection's status, since the status is worded for gRPC's own developers.
fn cause(status: &Status) -> String {
    let beneath = std::iter::successors(std::error::Error::source(status), |error| error.source());
    beneath.last().map_or(status.message().into(), ToString::to_string)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_has_a_host_and_a_port() {
        for good in ["npu-1.example:9000", "127.0.0.1:1", "[::1]:9000"] {
            assert_eq!(good.parse::<Address>().unwrap().to_string(), good);
        }
        for bad in ["", "npu1", ":9000", "npu1:0", "npu1:65536", "::1:9000", "https://npu1:9000", "a b:1"] {
            assert!(bad.parse::<Address>().is_err(), "{bad}");
        }
    }
}
