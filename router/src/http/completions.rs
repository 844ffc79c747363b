//! The answer of `/v1/completions`.

use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::envelope::{Envelope, Head, ReplyFields, Usage};
use super::error::ApiError;
use super::generate::{Call, Route};
use super::logprobs::{CompletionLogprobs, PromptLogprobs};
use super::openapi::{Fields, of};
use super::reply::{Event, event};
use crate::budget::Account;
use crate::engine::{self, Delta, Finish};
use crate::error::RequestError;
use crate::request::Ask;
use crate::request::completion::CompletionFields;

pub struct Completions(Envelope);

#[derive(Serialize, ToSchema)]
pub struct Completion {
    #[serde(flatten)]
    head: Head,
    choices: Vec<CompletionChoice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
}

#[derive(Serialize, ToSchema)]
struct CompletionChoice {
    index: usize,
    text: String,
    logprobs: Option<CompletionLogprobs>,
    finish_reason: Option<Finish>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs>,
}

impl Completions {
    fn body(&self, deltas: Vec<Delta>, usage: Option<engine::Usage>) -> Completion {
        let Envelope { labels, prompt_labels, token_ids, .. } = &self.0;
        let choice = |delta: Delta| CompletionChoice {
            index: delta.index,
            text: delta.text(),
            logprobs: labels
                .as_ref()
                .map(|labels| labels.completion(delta.echoed.iter().chain(&delta.generated))),
            finish_reason: delta.finish,
            prompt_logprobs: prompt_labels.as_ref().map(|labels| labels.prompt(&delta.prompt_scores)),
            token_ids: token_ids.then(|| delta.token_ids()),
            prompt_token_ids: delta.prompt.filter(|_| *token_ids),
        };
        let choices = deltas.into_iter().map(choice).collect();
        Completion { head: self.0.head("text_completion"), choices, usage: usage.map(Usage::of_completion) }
    }
}

impl Route for Completions {
    const ID_PREFIX: &str = "cmpl-";
    const SPANS: [&str; 2] = ["http.completions", "http.stream_completion"];
    const FIELDS: &[Fields] = &[of::<CompletionFields>, of::<ReplyFields>];
    type Whole = Completion;

    fn read(body: &Value, call: Call, _: &Account) -> Result<(Ask, Self), RequestError> {
        let ask = Ask::completion(body)?;
        let envelope = Envelope::read(body, &ask, call)?;
        Ok((ask, Self(envelope)))
    }

    fn whole(self, answers: Vec<Delta>, usage: engine::Usage) -> Completion {
        self.body(answers, Some(usage))
    }

    fn events(&mut self, delta: Delta) -> Vec<Event> {
        vec![event(self.body(vec![delta], None))]
    }

    fn last_events(&mut self, outcome: Result<engine::Usage, ApiError>) -> Vec<Event> {
        self.0.last_events(outcome.map(|usage| self.body(Vec::new(), Some(usage))))
    }
}
