//! Why a request was not served.

#[derive(Clone, Debug, thiserror::Error)]
pub enum RequestError {
    #[error("{field}: {problem}")]
    Invalid { field: String, problem: String },
    #[error(
        "{field}: it has {tokens} tokens, which leaves no room in the model's maximum context length of {limit}"
    )]
    TooLong { field: &'static str, tokens: String, limit: usize },
    #[error("{0}")]
    Malformed(String),
    #[error("model: {asked:?} does not exist; this server has {served:?}")]
    UnknownModel { asked: String, served: String },
    #[error("the queue is full; try again shortly")]
    Overloaded,
    #[error(
        "this request keeps crashing or hanging the model's workers, so it was stopped; do not retry it unchanged"
    )]
    KillsWorkers,
    /// The server is starting, stopping or has given up on its workers.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Failed(String),
}

pub fn invalid(field: impl Into<String>, problem: impl Into<String>) -> RequestError {
    RequestError::Invalid { field: field.into(), problem: problem.into() }
}
