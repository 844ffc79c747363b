//! What completions and chat completions have in common: the object around their choices.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::error::ApiError;
use super::generate::Call;
use super::logprobs::Labels;
use super::reply::{Event, event};
use crate::engine;
use crate::error::RequestError;
use crate::request::{Ask, fields};

#[derive(Deserialize, ToSchema)]
pub struct ReplyFields {
    stream_options: Option<StreamOptions>,
    return_token_ids: Option<bool>,
    return_tokens_as_token_ids: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub struct Head {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
}

#[derive(Serialize, ToSchema)]
pub struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_tokens_details: Option<CompletionDetails>,
}

#[derive(Serialize, ToSchema)]
struct PromptDetails {
    cached_tokens: usize,
}

#[derive(Serialize, ToSchema)]
pub struct CompletionDetails {
    pub reasoning_tokens: usize,
}

impl Usage {
    pub fn of_completion(usage: engine::Usage) -> Self {
        let engine::Usage { prompt_tokens, cached_tokens, completion_tokens, .. } = usage;
        Self {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens + completion_tokens,
            prompt_tokens_details: PromptDetails { cached_tokens },
            completion_tokens_details: None,
        }
    }

    pub fn of_chat(usage: engine::Usage) -> Self {
        let completion_tokens_details = Some(CompletionDetails { reasoning_tokens: usage.reasoning_tokens });
        Self { completion_tokens_details, ..Self::of_completion(usage) }
    }
}

/// How the client wants its answer written.
pub struct Envelope {
    pub call: Call,
    usage_in_stream: bool,
    pub token_ids: bool,
    /// Present if log-probabilities were asked for.
    pub labels: Option<Labels>,
    /// The same, for `prompt_logprobs`.
    pub prompt_labels: Option<Labels>,
}

impl Envelope {
    pub fn read(body: &Value, ask: &Ask, call: Call) -> Result<Self, RequestError> {
        let wanted: ReplyFields = fields(body)?;
        let include_usage = wanted.stream_options.and_then(|options| options.include_usage);
        let as_ids = wanted.return_tokens_as_token_ids == Some(true);
        let labels =
            |count: u32| Labels { tokenizer: call.tokenizer.clone(), as_ids, alternatives: count as usize };
        Ok(Self {
            usage_in_stream: call.always_include_usage || include_usage == Some(true),
            token_ids: wanted.return_token_ids == Some(true),
            labels: ask.top_logprobs.map(labels),
            prompt_labels: ask.prompt_logprobs.map(labels),
            call,
        })
    }

    pub fn head(&self, object: &'static str) -> Head {
        Head { id: self.call.id.clone(), object, created: self.call.created, model: self.call.model.clone() }
    }

    /// The chunk with the usage, if it is wanted, or else the error. Then `[DONE]`.
    pub fn last_events(&self, outcome: Result<impl Serialize, ApiError>) -> Vec<Event> {
        let last = outcome
            .map_or_else(|error| Some(event(error)), |chunk| self.usage_in_stream.then(|| event(chunk)));
        last.into_iter().chain([Event::DONE]).collect()
    }
}
