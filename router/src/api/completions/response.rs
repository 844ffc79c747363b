//! Writes the response of `/v1/completions`.

use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::request::{CompletionFields, read_request};
use crate::api::endpoint::Endpoint;
use crate::api::openapi::{Fields, schema_of};
use crate::api::output::envelope::{CallInfo, CompletionUsage, Envelope, ReplyFields, ResponseHead};
use crate::api::output::error::ApiError;
use crate::api::output::logprobs::{CompletionLogprobs, PromptLogprobs};
use crate::api::output::sse::{Event, event};
use crate::budget::Account;
use crate::engine::{Delta, Finish, Usage};
use crate::error::RequestError;
use crate::request::ApiRequest;

pub struct CompletionsEndpoint(Envelope);

#[derive(Serialize, ToSchema)]
pub struct Completion {
    #[serde(flatten)]
    head: ResponseHead,
    choices: Vec<CompletionChoice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<CompletionUsage>,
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

impl CompletionsEndpoint {
    fn body(&self, deltas: Vec<Delta>, usage: Option<Usage>) -> Completion {
        let Envelope { logprobs, prompt_logprobs, token_ids, .. } = &self.0;
        let choice = |delta: Delta| CompletionChoice {
            index: delta.index,
            text: delta.text(),
            logprobs: logprobs
                .as_ref()
                .map(|logprobs| logprobs.completion(delta.echoed.iter().chain(&delta.generated))),
            finish_reason: delta.finish,
            prompt_logprobs: prompt_logprobs.as_ref().map(|logprobs| logprobs.prompt(&delta.prompt_scores)),
            token_ids: token_ids.then(|| delta.token_ids()),
            prompt_token_ids: delta.prompt.filter(|_| *token_ids),
        };
        let choices = deltas.into_iter().map(choice).collect();
        Completion {
            head: self.0.head("text_completion"),
            choices,
            usage: usage.map(CompletionUsage::of_completion),
        }
    }
}

impl Endpoint for CompletionsEndpoint {
    const ID_PREFIX: &str = "cmpl-";
    const SPAN: &str = "http.completions";
    const STREAM_SPAN: &str = "http.stream_completion";
    const FIELDS: &[Fields] = &[schema_of::<CompletionFields>, schema_of::<ReplyFields>];
    type Response = Completion;
    type State = ();

    fn read(body: &Value, call: CallInfo, (): (), _: &Account) -> Result<(ApiRequest, Self), RequestError> {
        let request = read_request(body)?;
        let envelope = Envelope::read(body, &request, call)?;
        Ok((request, Self(envelope)))
    }

    fn response(self, answers: Vec<Delta>, usage: Usage) -> Completion {
        self.body(answers, Some(usage))
    }

    fn events(&mut self, delta: Delta) -> Vec<Event> {
        vec![event(self.body(vec![delta], None))]
    }

    fn last_events(&mut self, outcome: Result<Usage, ApiError>) -> Vec<Event> {
        self.0.last_events(outcome.map(|usage| self.body(Vec::new(), Some(usage))))
    }
}
