//! `POST /v1/completions`.

use serde::Serialize;
use serde_json::Value;

use super::generate::{Route, Style};
use super::logprobs::CompletionLogprobs;
use crate::engine::{Delta, Finish};
use crate::error::RequestError;
use crate::request::Ask;

pub struct Completions;

#[derive(Serialize)]
pub struct Choice {
    index: usize,
    text: String,
    logprobs: Option<CompletionLogprobs>,
    finish_reason: Option<Finish>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

impl Route for Completions {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    const SHARED_PROMPT: bool = false;
    type Choice = Choice;

    fn ask(body: &Value) -> Result<Ask, RequestError> {
        Ask::completion(body)
    }

    fn choice(delta: Delta, style: &Style) -> Choice {
        Choice {
            index: delta.index,
            logprobs: style
                .labels
                .as_ref()
                .map(|labels| labels.completion(delta.echoed.iter().chain(&delta.generated))),
            finish_reason: delta.finish,
            token_ids: style.token_ids.then(|| delta.token_ids()),
            prompt_token_ids: delta.prompt.filter(|_| style.token_ids),
            text: delta.text,
        }
    }
}
