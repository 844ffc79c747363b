//! The answer of `/v1/chat/completions`.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::envelope::{Envelope, Head, ReplyFields, Usage};
use super::error::ApiError;
use super::generate::{Call, Route};
use super::logprobs::{ChatLogprobs, PromptLogprobs};
use super::openapi::{Fields, of};
use super::reply::{Event, event};
use crate::budget::Account;
use crate::chat::Piece;
use crate::engine::{self, Delta, Finish};
use crate::error::RequestError;
use crate::request::chat::{ChatFields, ConversationFields, TemplateFields};
use crate::request::{Ask, Prompt, fields};

pub struct Chat {
    envelope: Envelope,
    include_reasoning: bool,
    has_tools: bool,
    choices: usize,
    has_begun: bool,
}

#[derive(Deserialize, ToSchema)]
pub struct ReasoningField {
    include_reasoning: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub struct ChatCompletion {
    #[serde(flatten)]
    head: Head,
    choices: Vec<ChatChoice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs>,
}

#[derive(Default, Serialize, ToSchema)]
struct ChatChoice {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Said>,
    /// In a stream, in place of `message`.
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Said>,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<Finish>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

#[derive(Default, Serialize, ToSchema)]
struct Said {
    /// In a stream, only a choice's first chunk has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: Option<String>,
    /// It is null in a whole message, and absent in a stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    refusal: Option<()>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
    /// The same as `reasoning`.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    tool_calls: Vec<ToolCall>,
}

/// In a stream, only a call's first chunk has its id, type and name.
#[derive(Default, Serialize, ToSchema)]
struct ToolCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: FunctionCall,
}

#[derive(Default, Serialize, ToSchema)]
struct FunctionCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

impl Chat {
    fn choice(&self, delta: Delta, streamed: bool) -> ChatChoice {
        let hidden =
            if self.include_reasoning { 0 } else { delta.reasoning_tokens.min(delta.generated.len()) };
        let shown = &delta.generated[hidden..];
        let mut said = Said { refusal: (!streamed).then_some(()), ..Said::default() };
        for piece in delta.pieces {
            match piece {
                Piece::Reasoning(text) => said.reasoning = Some(text).filter(|_| self.include_reasoning),
                Piece::Text(text) => *said.content.get_or_insert_default() += &text,
                Piece::Call { index, name } => said.tool_calls.push(ToolCall {
                    index: streamed.then_some(index),
                    id: Some(self.envelope.call.ids.fresh("call")),
                    r#type: Some("function"),
                    function: FunctionCall { name: Some(name), arguments: String::new() },
                }),
                Piece::Arguments { index, text } => {
                    if said.tool_calls.is_empty() {
                        said.tool_calls.push(ToolCall { index: Some(index), ..ToolCall::default() });
                    }
                    said.tool_calls.last_mut().expect("there is one").function.arguments += &text;
                }
            }
        }
        // Content is null only beside thinking or calls. A chunk cannot know yet whether calls will come.
        if delta.reasoning_tokens == 0 && said.tool_calls.is_empty() && !(streamed && self.has_tools) {
            said.content.get_or_insert_default();
        }
        said.reasoning_content = said.reasoning.clone();
        said.role = (!streamed || self.choices == 1 && delta.prompt.is_some()).then_some("assistant");
        let (message, chunk) = if streamed { (None, Some(said)) } else { (Some(said), None) };
        ChatChoice {
            index: delta.index,
            message,
            delta: chunk,
            logprobs: self.envelope.labels.as_ref().map(|labels| labels.chat(shown)),
            finish_reason: delta.finish,
            token_ids: self.envelope.token_ids.then(|| shown.iter().map(|placed| placed.token.id).collect()),
        }
    }

    fn chunk(&self, choices: Vec<ChatChoice>) -> ChatCompletion {
        ChatCompletion {
            head: self.envelope.head("chat.completion.chunk"),
            choices,
            usage: None,
            prompt_token_ids: None,
            prompt_logprobs: None,
        }
    }
}

impl Route for Chat {
    const ID_PREFIX: &str = "chatcmpl-";
    const SPANS: [&str; 2] = ["http.chat_completions", "http.stream_chat_completion"];
    const FIELDS: &[Fields] = &[
        of::<ConversationFields>,
        of::<TemplateFields>,
        of::<ChatFields>,
        of::<ReasoningField>,
        of::<ReplyFields>,
    ];
    type Whole = ChatCompletion;

    fn read(body: &Value, call: Call, _: &Account) -> Result<(Ask, Self), RequestError> {
        let ask = Ask::chat(body)?;
        let route = Self {
            envelope: Envelope::read(body, &ask, call)?,
            include_reasoning: fields::<ReasoningField>(body)?.include_reasoning != Some(false)
                && body["reasoning"]["exclude"] != true,
            has_tools: matches!(&ask.prompts[0], Prompt::Chat(chat) if !chat.tools.callable.is_empty()),
            choices: ask.options.choices(),
            has_begun: false,
        };
        Ok((ask, route))
    }

    fn whole(self, mut answers: Vec<Delta>, usage: engine::Usage) -> ChatCompletion {
        ChatCompletion {
            head: self.envelope.head("chat.completion"),
            prompt_token_ids: answers[0].prompt.take().filter(|_| self.envelope.token_ids),
            prompt_logprobs: self
                .envelope
                .prompt_labels
                .as_ref()
                .map(|labels| labels.prompt(&answers[0].prompt_scores)),
            choices: answers.into_iter().map(|answer| self.choice(answer, false)).collect(),
            usage: Some(Usage::of_chat(usage)),
        }
    }

    fn events(&mut self, delta: Delta) -> Vec<Event> {
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        // OpenAI's SDK needs the choices to appear in order, whichever has a token first.
        let openings = (0..self.choices).filter(|_| is_first && self.choices > 1).map(|index| {
            let delta = Some(Said { role: Some("assistant"), ..Said::default() });
            self.chunk(vec![ChatChoice { index, delta, ..ChatChoice::default() }])
        });
        let mut chunks: Vec<_> = openings.collect();
        let prompt_token_ids = delta.prompt.clone().filter(|_| is_first && self.envelope.token_ids);
        chunks.push(self.chunk(vec![self.choice(delta, true)]));
        chunks[0].prompt_token_ids = prompt_token_ids;
        chunks.into_iter().map(event).collect()
    }

    fn last_events(&mut self, outcome: Result<engine::Usage, ApiError>) -> Vec<Event> {
        let with_usage =
            |usage| ChatCompletion { usage: Some(Usage::of_chat(usage)), ..self.chunk(Vec::new()) };
        self.envelope.last_events(outcome.map(with_usage))
    }
}
