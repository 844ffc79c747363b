//! The answer of `/v1/responses`. The whole response is built by writing its events.

use axum::response::sse::Event;
use serde::Serialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::envelope::CompletionDetails;
use super::error::ApiError;
use super::fresh_id;
use super::generate::{Call, Route, named_event};
use super::openapi::{Fields, of};
use crate::chat::Piece;
use crate::engine::{Delta, Finish, Usage};
use crate::error::RequestError;
use crate::request::Ask;
use crate::request::chat::TemplateFields;
use crate::request::responses::{ResponsesFields, unqualified};

pub struct Responses {
    response: ResponseObject,
    /// Not taken yet.
    events: Vec<Event>,
    sequence_number: usize,
}

#[derive(Serialize, ToSchema)]
pub struct ResponseObject {
    id: String,
    object: &'static str,
    created_at: u64,
    model: String,
    status: Status,
    #[schema(value_type = Option<Object>)]
    error: Option<Value>,
    #[schema(value_type = Option<Object>)]
    incomplete_details: Option<Value>,
    output: Vec<Item>,
    usage: Option<ResponseUsage>,
    /// The request's settings, said back.
    #[serde(flatten)]
    #[schema(ignore, value_type = Object)]
    settings: Map<String, Value>,
}

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Serialize, ToSchema)]
struct Item {
    id: String,
    status: Status,
    #[serde(flatten)]
    kind: ItemKind,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ItemKind {
    Reasoning {
        summary: Vec<Value>,
        content: Vec<OutputPart>,
    },
    Message {
        role: &'static str,
        content: Vec<OutputPart>,
    },
    FunctionCall {
        call_id: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace: Option<String>,
        name: String,
        arguments: String,
    },
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum OutputPart {
    ReasoningText { text: String },
    OutputText { text: String, annotations: Vec<Value>, logprobs: Vec<Value> },
}

#[derive(Serialize, ToSchema)]
struct ResponseUsage {
    input_tokens: usize,
    input_tokens_details: InputDetails,
    output_tokens: usize,
    output_tokens_details: CompletionDetails,
    total_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct InputDetails {
    cached_tokens: usize,
    cache_write_tokens: usize,
}

impl ItemKind {
    /// What its text events are called, the text so far, and the other fields of those events.
    fn text(&mut self) -> (&'static str, &mut String, Value) {
        match self {
            Self::FunctionCall { name, arguments, .. } => {
                ("function_call_arguments", arguments, json!({"name": name}))
            }
            Self::Reasoning { content, .. } | Self::Message { content, .. } => match &mut content[0] {
                OutputPart::ReasoningText { text } => ("reasoning_text", text, json!({"content_index": 0})),
                OutputPart::OutputText { text, .. } => {
                    ("output_text", text, json!({"content_index": 0, "logprobs": []}))
                }
            },
        }
    }

    fn parts(&mut self) -> Option<&mut Vec<OutputPart>> {
        match self {
            Self::Reasoning { content, .. } | Self::Message { content, .. } => Some(content),
            Self::FunctionCall { .. } => None,
        }
    }
}

impl Responses {
    fn emit(&mut self, name: &str, mut fields: Value) {
        fields["sequence_number"] = self.sequence_number.into();
        self.sequence_number += 1;
        self.events.push(named_event(name, fields));
    }

    fn emit_response(&mut self, stage: &str) {
        self.emit(&format!("response.{stage}"), json!({"response": self.response}));
    }

    /// An event about the last item.
    fn emit_for_item(&mut self, name: &str, mut fields: Value) {
        let index = self.response.output.len() - 1;
        fields["output_index"] = index.into();
        match name.starts_with("output_item") {
            true => fields["item"] = json!(self.response.output[index]),
            false => fields["item_id"] = json!(self.response.output[index].id),
        }
        self.emit(&format!("response.{name}"), fields);
    }

    fn last_kind(&mut self) -> &mut ItemKind {
        &mut self.response.output.last_mut().expect("an item is open").kind
    }

    fn begin(&mut self) {
        if self.sequence_number == 0 {
            self.emit_response("created");
            self.emit_response("in_progress");
        }
    }

    fn write(&mut self, piece: Piece) {
        let (text, content) = (String::new(), Vec::new());
        match (&piece, self.response.output.last().map(|item| &item.kind)) {
            (Piece::Reasoning(_), Some(ItemKind::Reasoning { .. }))
            | (Piece::Text(_), Some(ItemKind::Message { .. }))
            | (Piece::Arguments { .. }, _) => {}
            (Piece::Reasoning(_), _) => self.open(
                "rs",
                ItemKind::Reasoning { summary: Vec::new(), content },
                Some(OutputPart::ReasoningText { text }),
            ),
            (Piece::Text(_), _) => {
                let part = OutputPart::OutputText { text, annotations: Vec::new(), logprobs: Vec::new() };
                self.open("msg", ItemKind::Message { role: "assistant", content }, Some(part));
            }
            (Piece::Call { name, .. }, _) => {
                let (namespace, name) = unqualified(&self.response.settings["tools"], name);
                self.open(
                    "fc",
                    ItemKind::FunctionCall { call_id: fresh_id("call"), namespace, name, arguments: text },
                    None,
                );
            }
        }
        if let Piece::Reasoning(more) | Piece::Text(more) | Piece::Arguments { text: more, .. } = piece {
            let (name, text, mut fields) = self.last_kind().text();
            *text += &more;
            fields["delta"] = more.into();
            self.emit_for_item(&format!("{name}.delta"), fields);
        }
    }

    fn open(&mut self, prefix: &str, kind: ItemKind, part: Option<OutputPart>) {
        self.close(Status::Completed);
        self.response.output.push(Item { id: fresh_id(prefix), status: Status::InProgress, kind });
        self.emit_for_item("output_item.added", json!({}));
        if let Some(part) = part {
            self.emit_for_item("content_part.added", json!({"content_index": 0, "part": part}));
            self.last_kind().parts().expect("it is not a call").push(part);
        }
    }

    fn close(&mut self, status: Status) {
        let Some(item) = self.response.output.last_mut() else { return };
        item.status = match &item.kind {
            ItemKind::FunctionCall { arguments, .. } if arguments.parse::<Value>().is_err() => {
                Status::Incomplete
            }
            _ => status,
        };
        let part = item.kind.parts().map(|parts| json!({"content_index": 0, "part": parts[0]}));
        let (name, text, mut fields) = item.kind.text();
        fields[if part.is_some() { "text" } else { "arguments" }] = text.clone().into();
        self.emit_for_item(&format!("{name}.done"), fields);
        if let Some(part) = part {
            self.emit_for_item("content_part.done", part);
        }
        self.emit_for_item("output_item.done", json!({}));
    }
}

impl Route for Responses {
    const ID_PREFIX: &str = "resp_";
    const SPANS: [&str; 2] = ["http.responses", "http.stream_response"];
    const MESSAGES: &str = "input";
    const FIELDS: &[Fields] = &[of::<ResponsesFields>, of::<TemplateFields>];
    type Whole = ResponseObject;

    fn read(body: &Value, call: Call) -> Result<(Ask, Self), RequestError> {
        let ask = Ask::responses(body)?;
        let Value::Object(mut settings) = json!({
            "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true,
            "reasoning": null, "temperature": null, "text": {"format": {"type": "text"}}, "tool_choice": "auto",
            "tools": [], "top_p": null,
        }) else {
            unreachable!("it is an object")
        };
        for (key, value) in settings.iter_mut().filter(|(key, _)| !body[key.as_str()].is_null()) {
            *value = body[key].clone();
        }
        settings.insert("store".into(), false.into());
        let response = ResponseObject {
            id: call.id,
            object: "response",
            created_at: call.created,
            model: call.model,
            status: Status::InProgress,
            error: None,
            incomplete_details: None,
            output: Vec::new(),
            usage: None,
            settings,
        };
        Ok((ask, Self { response, events: Vec::new(), sequence_number: 0 }))
    }

    fn whole(mut self, answers: Vec<Delta>, usage: Usage) -> ResponseObject {
        answers.into_iter().for_each(|answer| drop(self.events(answer)));
        self.last_events(Ok(usage));
        self.response
    }

    fn events(&mut self, delta: Delta) -> Vec<Event> {
        self.begin();
        delta.pieces.into_iter().for_each(|piece| self.write(piece));
        if let Some(finish) = delta.finish {
            let is_cut = finish == Finish::Length;
            self.response.status = if is_cut { Status::Incomplete } else { Status::Completed };
            self.response.incomplete_details = is_cut.then(|| json!({"reason": "max_output_tokens"}));
            self.close(self.response.status);
        }
        std::mem::take(&mut self.events)
    }

    fn idle_events(&mut self) -> Vec<Event> {
        if self.sequence_number == 0 {
            self.begin();
        } else {
            self.emit_response("in_progress");
        }
        std::mem::take(&mut self.events)
    }

    fn last_events(&mut self, outcome: Result<Usage, ApiError>) -> Vec<Event> {
        self.begin();
        match outcome {
            Ok(usage) => {
                self.response.usage = Some(ResponseUsage {
                    input_tokens: usage.prompt_tokens,
                    input_tokens_details: InputDetails {
                        cached_tokens: usage.cached_tokens,
                        cache_write_tokens: 0,
                    },
                    output_tokens: usage.completion_tokens,
                    output_tokens_details: CompletionDetails { reasoning_tokens: usage.reasoning_tokens },
                    total_tokens: usage.prompt_tokens + usage.completion_tokens,
                });
                self.emit_response(if self.response.status == Status::Completed {
                    "completed"
                } else {
                    "incomplete"
                });
            }
            Err(ApiError { error, .. }) => {
                // The SDK raises on the `error` key, and agents watch for the failed response.
                self.emit("error", json!({"message": error.message, "code": error.code, "param": error.param, "error": error}));
                self.response.status = Status::Failed;
                self.response.error = Some(json!({"code": "server_error", "message": error.message}));
                self.emit_response("failed");
            }
        }
        std::mem::take(&mut self.events)
    }
}
