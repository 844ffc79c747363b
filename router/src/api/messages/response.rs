//! Writes the response of Anthropic's `/v1/messages`. The whole message is built by writing its events.

use serde::Serialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::request::{MessagesFields, read_request};
use crate::api::endpoint::Endpoint;
use crate::api::input::content::seal_thinking;
use crate::api::input::template::TemplateFields;
use crate::api::openapi::{Fields, schema_of};
use crate::api::output::envelope::CallInfo;
use crate::api::output::error::ApiError;
use crate::api::output::ids::Ids;
use crate::api::output::sse::{Event, named_event};
use crate::budget::Account;
use crate::chat::Piece;
use crate::engine::{Delta, Finish, Usage};
use crate::error::RequestError;
use crate::request::ApiRequest;

/// Clients expect thinking to be signed, and send the signature back. The server never checks the signature.
const SIGNATURE: &str = "unsigned";

pub struct MessagesEndpoint {
    message: AnthropicMessage,
    ids: Ids,
    /// The JSON arguments so far of the last block, if that is a tool call.
    arguments: String,
    /// Whether a thinking block is sent without its text, which its signature then carries.
    omits_thinking: bool,
}

#[derive(Serialize, ToSchema)]
pub struct AnthropicMessage {
    id: String,
    r#type: &'static str,
    role: &'static str,
    model: String,
    content: Vec<Block>,
    stop_reason: Option<&'static str>,
    stop_sequence: Option<String>,
    usage: AnthropicUsage,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block {
    Thinking {
        thinking: String,
        signature: String,
    },
    Text {
        text: String,
    },
    ToolUse {
        id: String,
        name: String,
        #[schema(value_type = Object)]
        input: Map<String, Value>,
    },
}

#[derive(Serialize, ToSchema)]
struct AnthropicUsage {
    /// The prompt's tokens, without those that were read from the prefix cache.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    cache_creation_input_tokens: usize,
    output_tokens: usize,
    output_tokens_details: ThinkingTokens,
}

#[derive(Serialize, ToSchema)]
struct ThinkingTokens {
    thinking_tokens: usize,
}

impl From<Usage> for AnthropicUsage {
    fn from(usage: Usage) -> Self {
        Self {
            input_tokens: usage.prompt_tokens - usage.cached_tokens,
            cache_read_input_tokens: usage.cached_tokens,
            cache_creation_input_tokens: 0,
            output_tokens: usage.completion_tokens,
            output_tokens_details: ThinkingTokens { thinking_tokens: usage.reasoning_tokens },
        }
    }
}

impl MessagesEndpoint {
    fn write(&mut self, piece: Piece, events: &mut Vec<Event>) {
        let opened = match (&piece, self.message.content.last()) {
            (Piece::Reasoning(_), Some(Block::Thinking { .. }))
            | (Piece::Text(_), Some(Block::Text { .. }))
            | (Piece::Arguments { .. }, _) => None,
            (Piece::Reasoning(_), _) => {
                Some(Block::Thinking { thinking: String::new(), signature: String::new() })
            }
            (Piece::Text(_), _) => Some(Block::Text { text: String::new() }),
            (Piece::Call { name, .. }, _) => {
                Some(Block::ToolUse { id: self.ids.fresh("toolu"), name: name.clone(), input: Map::new() })
            }
        };
        if let Some(block) = opened {
            self.close_block(events);
            events.push(named_event(
                "content_block_start",
                json!({"index": self.message.content.len(), "content_block": block}),
            ));
            self.message.content.push(block);
        }
        let (text, more, kind, key) = match (self.message.content.last_mut(), piece) {
            (Some(Block::Thinking { thinking, .. }), Piece::Reasoning(more)) => {
                (thinking, more, "thinking_delta", "thinking")
            }
            (Some(Block::Text { text }), Piece::Text(more)) => (text, more, "text_delta", "text"),
            (_, Piece::Arguments { text: more, .. }) => {
                (&mut self.arguments, more, "input_json_delta", "partial_json")
            }
            _ => return,
        };
        *text += &more;
        if !(self.omits_thinking && key == "thinking") {
            events.push(self.block_delta(json!({"type": kind, key: more})));
        }
    }

    fn block_delta(&self, delta: Value) -> Event {
        named_event("content_block_delta", json!({"index": self.message.content.len() - 1, "delta": delta}))
    }

    fn close_block(&mut self, events: &mut Vec<Event>) {
        match self.message.content.last_mut() {
            None => return,
            Some(Block::Text { .. }) => {}
            Some(Block::Thinking { thinking, signature }) => {
                *signature = if self.omits_thinking {
                    seal_thinking(&std::mem::take(thinking))
                } else {
                    SIGNATURE.into()
                };
                let delta = json!({"type": "signature_delta", "signature": signature});
                events.push(self.block_delta(delta));
            }
            // Arguments that were cut short are no object, and the stop reason says so.
            Some(Block::ToolUse { input, .. }) => {
                *input = serde_json::from_str(&std::mem::take(&mut self.arguments)).unwrap_or_default()
            }
        }
        events.push(named_event("content_block_stop", json!({"index": self.message.content.len() - 1})));
    }
}

impl Endpoint for MessagesEndpoint {
    const ID_PREFIX: &str = "msg_";
    const SPAN: &str = "http.messages";
    const STREAM_SPAN: &str = "http.stream_message";
    const FIELDS: &[Fields] = &[schema_of::<MessagesFields>, schema_of::<TemplateFields>];
    type Response = AnthropicMessage;
    type State = ();

    fn read(body: &Value, call: CallInfo, (): (), _: &Account) -> Result<(ApiRequest, Self), RequestError> {
        let message = AnthropicMessage {
            id: call.id,
            r#type: "message",
            role: "assistant",
            model: call.model,
            content: Vec::new(),
            stop_reason: None,
            stop_sequence: None,
            usage: Usage::default().into(),
        };
        let omits_thinking = body["thinking"]["display"] == "omitted";
        Ok((read_request(body)?, Self { message, ids: call.ids, arguments: String::new(), omits_thinking }))
    }

    fn response(mut self, answers: Vec<Delta>, usage: Usage) -> AnthropicMessage {
        for answer in answers {
            self.events(answer);
        }
        AnthropicMessage { usage: usage.into(), ..self.message }
    }

    fn events(&mut self, delta: Delta) -> Vec<Event> {
        let mut events = Vec::new();
        if let Some(prompt) = delta.prompt {
            let usage =
                Usage { prompt_tokens: prompt.len(), cached_tokens: delta.cached_tokens, ..Usage::default() };
            self.message.usage = usage.into();
            events.push(named_event("message_start", json!({"message": self.message})));
        }
        for piece in delta.pieces {
            self.write(piece, &mut events);
        }
        if let Some(finish) = delta.finish {
            self.close_block(&mut events);
            self.message.stop_reason = Some(match finish {
                Finish::Stop if delta.stop.is_some() => "stop_sequence",
                Finish::Stop => "end_turn",
                Finish::Length if delta.filled_context => "model_context_window_exceeded",
                Finish::Length => "max_tokens",
                Finish::ToolCalls => "tool_use",
            });
            self.message.stop_sequence = delta.stop;
        }
        events
    }

    fn idle_events(&mut self) -> Vec<Event> {
        vec![named_event("ping", json!({}))]
    }

    fn last_events(&mut self, outcome: Result<Usage, ApiError>) -> Vec<Event> {
        let delta =
            json!({"stop_reason": self.message.stop_reason, "stop_sequence": self.message.stop_sequence});
        match outcome {
            Ok(usage) => vec![
                named_event("message_delta", json!({"delta": delta, "usage": AnthropicUsage::from(usage)})),
                named_event("message_stop", json!({})),
            ],
            Err(error) => vec![named_event("error", json!({"error": error.anthropic_body()["error"]}))],
        }
    }
}
