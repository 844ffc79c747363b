//! The ways in which an HTTP request fails.

use reqwest::StatusCode;
use serde_json::Value;

use crate::sanitize::one_line;

/// A network failure holds only its root cause, because the layers above that add nothing for a user.
#[derive(Debug, thiserror::Error)]
pub enum HttpError {
    #[error("cannot connect: {0}")]
    Connect(String),
    #[error("no answer: {0}")]
    NoResponse(String),
    #[error("the reply broke off: {0}")]
    BrokenBody(String),
    /// The response's status is not 2xx.
    #[error("{}", describe_status(*status, body))]
    Status { status: StatusCode, body: Vec<u8> },
}

impl HttpError {
    pub(super) fn from_send(error: reqwest::Error) -> Self {
        if error.is_connect() {
            Self::Connect(root_cause(error))
        } else {
            Self::NoResponse(root_cause(error))
        }
    }

    pub(super) fn from_body(error: reqwest::Error) -> Self {
        Self::BrokenBody(root_cause(error))
    }
}

fn root_cause(error: reqwest::Error) -> String {
    anyhow::Error::new(error).root_cause().to_string()
}

fn describe_status(status: StatusCode, body: &[u8]) -> String {
    if status == StatusCode::UNAUTHORIZED {
        return "the API key is missing or wrong; --api-key gives it".into();
    }
    let message = error_message(body).unwrap_or_else(|| String::from_utf8_lossy(body).into_owned());
    format!("{status}: {}", one_line(&message))
}

/// Finds the message in any of the JSON shapes that servers give their errors.
pub fn error_message(json: &[u8]) -> Option<String> {
    let body: Value = serde_json::from_slice(json).ok()?;
    let places = [&body["error"]["message"], &body["error"], &body["message"], &body["detail"]];
    match places.into_iter().find(|value| !value.is_null())? {
        Value::String(message) => Some(message.clone()),
        other => Some(other.to_string()),
    }
}
