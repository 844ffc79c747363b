//! Where a request comes from, as far as its connection and its headers tell.

use std::net::{IpAddr, SocketAddr};

use axum::extract::{ConnectInfo, Request};
use axum::http::header;
use axum::http::uri::Authority;

/// A proxy on this machine makes every client a loopback peer, and adds one of these headers.
const PROXY_HEADERS: [&str; 5] = ["forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip"];

/// Returns whether a program on this machine has sent the request straight to the server.
pub fn is_local(request: &Request) -> bool {
    let peer = request.extensions().get::<ConnectInfo<SocketAddr>>();
    peer.is_some_and(|peer| peer.ip().to_canonical().is_loopback())
        && !PROXY_HEADERS.into_iter().any(|name| request.headers().contains_key(name))
        && !names_foreign_host(request, &[])
}

/// Returns whether the request calls the server by a name that somebody else's DNS could have pointed at it.
pub fn names_foreign_host(request: &Request, allowed: &[String]) -> bool {
    let is_own = |authority: Authority| {
        let host = authority.host().trim_end_matches('.').to_ascii_lowercase();
        host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || host.rsplit('.').next() == Some("localhost")
            || allowed.contains(&host)
    };
    let headers = request.headers().get_all(header::HOST).iter();
    let named = headers.map(|host| Authority::try_from(host.as_bytes()).ok());
    !named.chain(request.uri().authority().cloned().map(Some)).all(|authority| authority.is_some_and(is_own))
}
