//! Ranks on other hosts.
//!
//! `worker --listen` is a *listener* that owns one device. A router dials it over mutual TLS and claims it, and then
//! has a rank there for as long as the claim lasts. This module is the router's end, with what both ends must agree on.

mod dial;
pub mod tls;

use std::time::Duration;

pub use self::dial::{Address, Claim, Greeted, RemoteWorkers};
pub use self::tls::TlsFiles;

/// Both ends ping a quiet connection this often, since a host that is cut off closes nothing.
pub const PING_INTERVAL: Duration = Duration::from_secs(1);
/// A ping may take long enough to ride out a busy host or a link that flaps, since a false alarm costs a reload.
pub const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// The limit on everything from the first packet to the answer to the greeting.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns the version that both ends must agree on. Ranks of two builds might issue different collectives even with one
/// protocol, and builds that cannot name their commits still differ in the protocol.
pub fn version(build: &str) -> String {
    let protocol = blake3::hash(pypto_proto::DEFINITION.as_bytes());
    format!("{build} with protocol {}", &protocol.to_hex()[..8])
}
