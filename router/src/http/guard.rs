//! What every request passes before it is routed: its id, the check of its origin, and the API key.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::Api;
use super::error::ApiError;

const MAX_ID_BYTES: usize = 128;

/// The client's `X-Request-Id`, or a random one.
#[derive(Clone)]
pub struct CallId(pub String);

/// Whether probes and scrapers reach `path` without the key.
pub fn is_open(path: &str) -> bool {
    matches!(path.split('/').nth(1), Some("health" | "metrics"))
}

pub async fn guard(State(api): State<Arc<Api>>, mut request: Request, next: Next) -> Response {
    // It goes into logs and answers, so only a plain word is taken.
    let is_plain =
        |id: &&str| (1..=MAX_ID_BYTES).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic());
    let given = request.headers().get("x-request-id").and_then(|id| id.to_str().ok()).filter(is_plain);
    let id = given.map_or_else(|| format!("{:032x}", rand::random::<u128>()), String::from);
    let id_header = HeaderValue::from_str(&id).expect("it is visible ASCII");
    request.extensions_mut().insert(CallId(id));

    let is_anthropic = request.uri().path().starts_with("/v1/messages");
    let origin = request.headers().get(header::ORIGIN).cloned();
    let allowed_origin = origin.clone().filter(|origin| api.allows(origin));
    // A browser names the page in every request that can act, even in those that it does not ask leave for.
    let is_foreign = origin.is_some() && allowed_origin.is_none();
    let mut response = if is_foreign && ![Method::GET, Method::HEAD].contains(request.method()) {
        let message = "web pages may not call this server, unless --allowed-origins names theirs";
        ApiError::new(StatusCode::FORBIDDEN, message.into()).into_response()
    } else if allowed_origin.is_some() && request.method() == Method::OPTIONS {
        preflight(request.headers())
    } else if !is_open(request.uri().path()) && !api.accepts_key(request.headers()) {
        let message =
            "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
        ApiError::new(StatusCode::UNAUTHORIZED, message.into()).into_response()
    } else {
        next.run(request).await
    };

    if is_anthropic {
        response = ApiError::in_anthropic_shape(response);
        response.headers_mut().insert("request-id", id_header.clone());
    }
    let headers = response.headers_mut();
    headers.insert("x-request-id", id_header);
    if !api.settings.allowed_origins.is_empty() {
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

impl Api {
    fn allows(&self, origin: &HeaderValue) -> bool {
        let is_it =
            |allowed: &String| allowed == "*" || allowed.as_bytes().eq_ignore_ascii_case(origin.as_bytes());
        self.settings.allowed_origins.iter().any(is_it)
    }

    fn accepts_key(&self, headers: &HeaderMap) -> bool {
        let Some(key) = &self.settings.key else { return true };
        let bearer =
            headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, key)| key);
        let mut offered = bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
        // Hashes compare in constant time, and hide the key's length too.
        offered.any(|offered| blake3::hash(offered.trim_ascii()) == blake3::hash(key.as_bytes()))
    }
}
