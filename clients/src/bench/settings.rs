//! What all runs of a benchmark have in common.

use std::time::Duration;

use serde_json::{Map, Value};

pub struct BenchSettings {
    pub url: String,
    pub key: Option<String>,
    /// The model to ask for. The default is the first that the server lists.
    pub model: Option<String>,
    /// Whether to use the chat completions route instead of the completions route.
    pub chat: bool,
    pub stream: bool,
    pub input_tokens: usize,
    /// How many of `input_tokens` are a prefix that all requests of a run share.
    pub shared_tokens: usize,
    pub max_tokens: u32,
    /// Fields to set in every request body. A null one is taken out of the body instead.
    pub extra_fields: Map<String, Value>,
    /// The longest that one request may take.
    pub timeout: Duration,
    pub seed: Option<u64>,
}
