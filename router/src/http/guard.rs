//! The checks that every request passes before it is routed: its origin, host, key and peer. The request gets its id
//! here too.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::caller;
use super::connection::Surplus;
use super::state::AppState;
use crate::api::output::error::ApiError;

const MAX_ID_BYTES: usize = 128;
/// The routes that change the server for all its clients.
const ADMIN_ROUTES: [&str; 8] = [
    "/reset_prefix_cache",
    "/sleep",
    "/wake_up",
    "/start_profile",
    "/stop_profile",
    "/v1/load_lora_adapter",
    "/v1/unload_lora_adapter",
    "/v1/pin_lora_adapter",
];
/// The routes that tell nothing but whether the server is up.
const PROBE_ROUTES: [&str; 2] = ["/health", "/health/live"];

/// The client's `X-Request-Id`, or a random one.
#[derive(Clone)]
pub struct CallId(pub String);

/// Returns whether probes and scrapers reach `path` without the key.
pub fn is_open(path: &str) -> bool {
    matches!(path.split('/').nth(1), Some("health" | "metrics"))
}

pub async fn guard(State(app): State<Arc<AppState>>, mut request: Request, next: Next) -> Response {
    // The id goes into logs and responses, so only a plain word is taken.
    let is_plain =
        |id: &&str| (1..=MAX_ID_BYTES).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic());
    let given = request.headers().get("x-request-id").and_then(|id| id.to_str().ok()).filter(is_plain);
    let id = given.map_or_else(|| format!("{:032x}", rand::random::<u128>()), String::from);
    let id_header = HeaderValue::from_str(&id).expect("it is visible ASCII");
    request.extensions_mut().insert(CallId(id));

    let is_anthropic = request.uri().path().starts_with("/v1/messages");
    let origin = request.headers().get(header::ORIGIN).cloned();
    let allowed_origin = origin.clone().filter(|origin| app.allows(origin));
    // A browser names the page in every request that can act, even in those that it does not ask leave for.
    let is_foreign = origin.is_some() && allowed_origin.is_none();
    let mut response = if is_foreign && ![Method::GET, Method::HEAD].contains(request.method()) {
        let message = "web pages may not call this server, unless --allowed-origins names theirs";
        ApiError::new(StatusCode::FORBIDDEN, message.into()).into_response()
    } else if allowed_origin.is_some() && request.method() == Method::OPTIONS {
        preflight(request.headers())
    } else if let Err((status, message)) = app.admit(&request) {
        ApiError::new(status, message.into()).into_response()
    } else if request.extensions().get::<Surplus>().is_some() && !is_open(request.uri().path()) {
        let message = "the server has as many connections as it can take; try again shortly";
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, message.into()).into_response()
    } else {
        next.run(request).await
    };

    if is_anthropic {
        response = ApiError::in_anthropic_shape(response);
        response.headers_mut().insert("request-id", id_header.clone());
    }
    let headers = response.headers_mut();
    headers.insert("x-request-id", id_header);
    if !app.settings.allowed_origins.is_empty() {
        headers.insert(header::VARY, HeaderValue::from_static("origin"));
    }
    if let Some(origin) = allowed_origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(
            header::ACCESS_CONTROL_EXPOSE_HEADERS,
            HeaderValue::from_static("x-request-id, request-id, retry-after"),
        );
    }
    response
}

fn preflight(request: &HeaderMap) -> Response {
    let wanted = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let fixed = [
        (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE"),
        (header::ACCESS_CONTROL_MAX_AGE, "600"),
    ];
    (StatusCode::OK, fixed, wanted.map(|names| [(header::ACCESS_CONTROL_ALLOW_HEADERS, names)]), ())
        .into_response()
}

impl AppState {
    fn admit(&self, request: &Request) -> Result<(), (StatusCode, &'static str)> {
        let path = request.uri().path();
        let allowed = self.settings.allowed_hosts.as_ref();
        let is_foreign = allowed.is_some_and(|allowed| caller::names_foreign_host(request, allowed));
        // Under a foreign name, the caller may be a web page that has used DNS rebinding.
        let needs_no_key = if is_foreign { PROBE_ROUTES.contains(&path) } else { is_open(path) };
        match &self.settings.key {
            Some(key) if needs_no_key || offers_key(request.headers(), key) => Ok(()),
            Some(_) => Err((
                StatusCode::UNAUTHORIZED,
                "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`",
            )),
            None if is_foreign => Err((
                StatusCode::FORBIDDEN,
                "the Host header is not a name of this server; --allowed-hosts adds a name, such as a proxy's",
            )),
            None if ADMIN_ROUTES.contains(&path) && !caller::is_local(request) => Err((
                StatusCode::FORBIDDEN,
                "this route changes the server, so without --api-key it can only be called at localhost, with no proxy",
            )),
            None => Ok(()),
        }
    }

    fn allows(&self, origin: &HeaderValue) -> bool {
        let is_it =
            |allowed: &String| allowed == "*" || allowed.as_bytes().eq_ignore_ascii_case(origin.as_bytes());
        self.settings.allowed_origins.iter().any(is_it)
    }
}

fn offers_key(headers: &HeaderMap, key: &str) -> bool {
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, key)| key);
    let mut offered = bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
    // Hashes compare in constant time, and hide the key's length too.
    offered.any(|offered| blake3::hash(offered.trim_ascii()) == blake3::hash(key.as_bytes()))
}
