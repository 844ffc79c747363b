//! Ranks on other hosts.
//!
//! `worker --listen` is a [`listener`] that owns one device. A router [`dial`]s it over mutual TLS and claims it.
//! It then starts the same worker process that a router would, and passes the router's calls on. When the claim
//! or its connection ends it kills that process, which frees the card and the HCCL group whatever they were doing.

mod dial;
mod listener;
mod tls;

use std::time::Duration;

pub use self::dial::{Address, Claim, Greeted, Workers};
pub use self::listener::{ListenerSettings, listen};
pub use self::tls::TlsFiles;

/// Both ends ping a quiet connection this often, since a host that is cut off closes nothing.
const PING_INTERVAL: Duration = Duration::from_secs(1);
/// Long enough to ride out a busy host or a link that flaps: a false alarm costs a whole reload.
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// For everything up to the greeting.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// What both ends must agree on. Ranks of two builds might issue different collectives even with one
/// protocol, and builds that cannot name their commits still differ in the protocol.
fn version(build: &str) -> String {
    let protocol = blake3::hash(pypto_proto::DEFINITION.as_bytes());
    format!("{build} with protocol {}", &protocol.to_hex()[..8])
}
