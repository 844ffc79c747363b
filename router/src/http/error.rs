//! The one place where errors become HTTP statuses, in OpenAI's shape.

use axum::Json;
use axum::extract::rejection::BytesRejection;
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::MAX_BODY_BYTES;
use crate::error::RequestError;

pub struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    fn new(status: StatusCode, message: String) -> Self {
        Self { status, message, param: None, code: None }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl From<RequestError> for ApiError {
    fn from(error: RequestError) -> Self {
        let message = error.to_string();
        let (status, param, code) = match error {
            RequestError::Invalid { field, .. } => (StatusCode::BAD_REQUEST, Some(field), None),
            RequestError::TooLong { field, .. } => {
                (StatusCode::BAD_REQUEST, Some(field.into()), Some("context_length_exceeded"))
            }
            RequestError::Malformed(_) => (StatusCode::BAD_REQUEST, None, None),
            RequestError::UnknownModel { .. } => {
                (StatusCode::NOT_FOUND, Some("model".into()), Some("model_not_found"))
            }
            RequestError::Overloaded => (StatusCode::TOO_MANY_REQUESTS, None, Some("queue_full")),
            // Clients retry 408, 409, 429 and 5xx.
            RequestError::KillsWorkers => {
                (StatusCode::UNPROCESSABLE_ENTITY, None, Some("request_kills_workers"))
            }
            RequestError::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, None, None),
            RequestError::Failed(_) => (StatusCode::INTERNAL_SERVER_ERROR, None, None),
        };
        Self { status, message, param, code }
    }
}

impl From<BytesRejection> for ApiError {
    fn from(rejection: BytesRejection) -> Self {
        let message = match rejection.status() {
            StatusCode::PAYLOAD_TOO_LARGE => {
                format!("the body is over the limit of {} MiB", MAX_BODY_BYTES >> 20)
            }
            _ => rejection.body_text(),
        };
        Self::new(rejection.status(), message)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let passing = [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE].contains(&self.status);
        (self.status, passing.then_some([(header::RETRY_AFTER, "1")]), Json(self.body())).into_response()
    }
}

impl IntoResponse for RequestError {
    fn into_response(self) -> Response {
        ApiError::from(self).into_response()
    }
}

pub async fn no_route(uri: Uri) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path()))
}

pub async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}
