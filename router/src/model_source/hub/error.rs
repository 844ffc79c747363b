//! The ways in which a request to the hub fails.

use std::time::Duration;

use reqwest::StatusCode;

#[derive(Debug, thiserror::Error)]
pub enum HubError {
    #[error("{0}")]
    Unreachable(String),
    #[error("the hub answered {status}")]
    Unavailable { status: StatusCode, retry_after: Option<Duration> },
    /// An answer broke off, or was not what had been announced.
    #[error("{0}")]
    Transfer(String),
    #[error("the hub has no such repository")]
    NoRepository,
    #[error("the repository has no such branch, tag or commit")]
    NoRevision,
    #[error("the hub answered 404 Not Found")]
    NoFile,
    #[error("{0}")]
    Denied(String),
}
