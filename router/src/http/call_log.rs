//! The outermost layer, which gives each request its id and opens its [`Call`]. So the guards' refusals, and clients
//! that hang up, are accounted for like any answer.

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::{ConnectInfo, Request, State};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;

use super::guard::CallId;
use super::state::AppState;
use crate::api::output::error::ApiError;
use crate::error::brief;
use crate::monitoring::calls::{Arrival, Call, CallLog, Failure};

const METHODS: [&str; 7] = ["GET", "POST", "DELETE", "HEAD", "OPTIONS", "PUT", "PATCH"];
const OTHER_METHOD: &str = "_OTHER";
const UNKNOWN_ROUTE: &str = "unknown";
/// The statuses that alerts watch. Their counters start at 0, since Prometheus misses the first rise of a new one.
const ALERTED_STATUSES: [u16; 4] = [200, 429, 500, 503];
/// The routes that have such counters start with one of these.
const MODEL_ROUTES: [&str; 4] = ["/v1/", "/v2/", "/rerank", "/score"];

pub struct CallRecorder {
    log: Arc<CallLog>,
    /// The paths of all routes. Only these become labels, so clients cannot add series.
    routes: Vec<&'static str>,
}

impl CallRecorder {
    pub fn new(app: &AppState, routes: Vec<&'static str>) -> Arc<Self> {
        for route in routes.iter().filter(|route| MODEL_ROUTES.iter().any(|start| route.starts_with(start))) {
            for status in ALERTED_STATUSES {
                app.metrics.http_requests(route, status);
            }
        }
        Arc::new(Self { log: Arc::clone(&app.calls), routes })
    }

    fn route_of(&self, path: &str) -> Option<&'static str> {
        let matches = |route: &&str| match route.split_once('{') {
            Some((fixed, _)) => path.starts_with(fixed),
            None => *route == path,
        };
        self.routes.iter().copied().find(matches)
    }

    fn arrival(&self, id: String, request: &Request) -> Arrival {
        let path = request.uri().path();
        let route = self.route_of(path);
        let is_polled =
            matches!(path.split('/').nth(1), Some("" | "page" | "openapi.json" | "health" | "metrics"));
        let peer = request.extensions().get::<ConnectInfo<SocketAddr>>();
        Arrival {
            id,
            method: METHODS.into_iter().find(|&name| request.method() == name).unwrap_or(OTHER_METHOD),
            route: route.unwrap_or(UNKNOWN_ROUTE),
            unknown_path: route.is_none().then(|| brief(path)),
            client: peer.map(|peer| peer.ip().to_canonical()),
            is_routine: is_polled || request.method() == Method::OPTIONS,
            trace: self.log.tracer.as_ref().and_then(|tracer| tracer.sampler.sample(request.headers())),
        }
    }
}

pub async fn record_call(
    State(recorder): State<Arc<CallRecorder>>,
    mut request: Request,
    next: Next,
) -> Response {
    let id = CallId::of(request.headers());
    let call = Call::begin(Arc::clone(&recorder.log), recorder.arrival(id.0.clone(), &request));
    request.extensions_mut().insert(id);
    let response = call.scope(next.run(request)).await;
    call.set_status(response.status().as_u16());
    if let Some(error) = response.extensions().get::<ApiError>() {
        call.fail(error.failure());
    }
    response
}

/// Why a connection was ended before any request of it reached the routes.
pub enum Unreadable {
    Handshake,
    MalformedHead,
    LargeHead,
}

/// Accounts for such a connection as a refused call. The library's `error` quotes nothing that the client sent.
pub fn record_unreadable(log: &Arc<CallLog>, peer: SocketAddr, what: Unreadable, error: impl Display) {
    let (status, cause) = match what {
        Unreadable::Handshake => (StatusCode::BAD_REQUEST, "bad_handshake"),
        Unreadable::MalformedHead => (StatusCode::BAD_REQUEST, "malformed_http"),
        Unreadable::LargeHead => (StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "too_large"),
    };
    let arrival = Arrival {
        id: CallId::of(&HeaderMap::new()).0,
        method: OTHER_METHOD,
        route: UNKNOWN_ROUTE,
        client: Some(peer.ip().to_canonical()),
        ..Arrival::default()
    };
    let call = Call::begin(Arc::clone(log), arrival);
    call.set_status(status.as_u16());
    call.fail(Failure { cause, detail: Some(brief(&error.to_string())), is_ours: false });
}
