//! Writes the response of `/v1/responses`. The whole response is built by writing its events.

use std::mem::take;
use std::sync::Arc;

use serde_json::{Value, json};

use super::object::{Item, ItemKind, OutputPart, ResponseObject, Status, settings};
use super::request::{InputFields, ResponsesFields, read_request};
use super::store::{ResponseStore, StoredConversation};
use super::tools::{OfferedTools, ToolName};
use crate::api::endpoint::Endpoint;
use crate::api::input::fields::fields;
use crate::api::input::template::TemplateFields;
use crate::api::openapi::{Fields, schema_of};
use crate::api::output::envelope::CallInfo;
use crate::api::output::error::ApiError;
use crate::api::output::ids::Ids;
use crate::api::output::sse::{Event, named_event};
use crate::budget::{Account, tree_bytes};
use crate::chat::Piece;
use crate::engine::{Delta, Finish, Usage};
use crate::error::RequestError;
use crate::request::ApiRequest;

pub struct ResponsesEndpoint {
    response: ResponseObject,
    ids: Ids,
    offered: OfferedTools,
    /// The model writes a custom tool's input as a function's arguments. They are kept here until they are whole.
    custom_arguments: String,
    /// Where the response is to be stored, and the conversation that led to it.
    storing: Option<(Arc<ResponseStore>, StoredConversation)>,
    /// The events that have been written and not yet sent.
    events: Vec<Event>,
    sequence_number: usize,
}

impl ResponsesEndpoint {
    fn emit(&mut self, name: &str, mut fields: Value) {
        fields["sequence_number"] = self.sequence_number.into();
        self.sequence_number += 1;
        self.events.push(named_event(name, fields));
    }

    fn emit_response(&mut self, stage: &str) {
        self.emit(&format!("response.{stage}"), json!({"response": self.response}));
    }

    /// Writes an event about the last item.
    fn emit_for_item(&mut self, name: &str, mut fields: Value) {
        let index = self.response.output.len() - 1;
        fields["output_index"] = index.into();
        if name.starts_with("output_item") {
            fields["item"] = json!(self.response.output[index])
        } else {
            fields["item_id"] = json!(self.response.output[index].id)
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
        let text = String::new();
        let content = Vec::new();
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
                let ToolName { namespace, name, is_custom } = self.offered.find(name);
                let call_id = self.ids.fresh("call");
                if is_custom {
                    self.open("ctc", ItemKind::CustomToolCall { call_id, namespace, name, input: text }, None)
                } else {
                    self.open(
                        "fc",
                        ItemKind::FunctionCall { call_id, namespace, name, arguments: text },
                        None,
                    )
                }
            }
        }
        if let Piece::Reasoning(more) | Piece::Text(more) | Piece::Arguments { text: more, .. } = piece {
            match self.last_kind() {
                ItemKind::CustomToolCall { .. } => self.custom_arguments += &more,
                _ => self.extend(more),
            }
        }
    }

    fn extend(&mut self, more: String) {
        let (name, text, mut fields) = self.last_kind().text();
        *text += &more;
        fields["delta"] = more.into();
        self.emit_for_item(&format!("{name}.delta"), fields);
    }

    fn open(&mut self, prefix: &str, kind: ItemKind, part: Option<OutputPart>) {
        self.close(Status::Completed);
        self.response.output.push(Item { id: self.ids.fresh(prefix), status: Status::InProgress, kind });
        self.emit_for_item("output_item.added", json!({}));
        if let Some(part) = part {
            self.emit_for_item("content_part.added", json!({"content_index": 0, "part": part}));
            self.last_kind().parts().expect("it is not a call").push(part);
        }
    }

    fn close(&mut self, status: Status) {
        let (key, is_whole) = match self.response.output.last().map(|item| &item.kind) {
            None => return,
            Some(ItemKind::FunctionCall { arguments, .. }) => {
                ("arguments", arguments.parse::<Value>().is_ok())
            }
            Some(ItemKind::CustomToolCall { .. }) => {
                let (input, is_whole) = custom_input(take(&mut self.custom_arguments));
                self.extend(input);
                ("input", is_whole)
            }
            Some(_) => ("text", true),
        };
        let item = self.response.output.last_mut().expect("an item is open");
        item.status = if is_whole { status } else { Status::Incomplete };
        let part = item.kind.parts().map(|parts| json!({"content_index": 0, "part": parts[0]}));
        let (name, text, mut fields) = item.kind.text();
        fields[key] = text.clone().into();
        self.emit_for_item(&format!("{name}.done"), fields);
        if let Some(part) = part {
            self.emit_for_item("content_part.done", part);
        }
        self.emit_for_item("output_item.done", json!({}));
    }

    fn store(&mut self) {
        let Some((store, conversation)) = self.storing.take() else { return };
        let output = self.response.output.iter().map(|item| (item.id.clone(), json!(item).to_string()));
        store.insert(&self.response.id, json!(self.response).to_string(), conversation, output.collect());
    }
}

/// Returns a custom tool's input, and whether it is whole. Arguments that hold more than one text are passed on as they
/// are.
fn custom_input(arguments: String) -> (String, bool) {
    let only_text = |parsed: Value| {
        let object = parsed.as_object().filter(|object| object.len() == 1)?;
        object.values().next()?.as_str().map(String::from)
    };
    match arguments.parse() {
        Ok(parsed) => (only_text(parsed).unwrap_or(arguments), true),
        Err(_) => (format!("{arguments}\"}}").parse().ok().and_then(only_text).unwrap_or(arguments), false),
    }
}

impl Endpoint for ResponsesEndpoint {
    const ID_PREFIX: &str = "resp_";
    const SPAN: &str = "http.responses";
    const STREAM_SPAN: &str = "http.stream_response";
    const MESSAGES_FIELD: &str = "input";
    const FIELDS: &[Fields] =
        &[schema_of::<InputFields>, schema_of::<ResponsesFields>, schema_of::<TemplateFields>];
    type Response = ResponseObject;
    type State = Arc<ResponseStore>;

    fn read(
        body: &Value,
        call: CallInfo,
        store: Arc<ResponseStore>,
        account: &Account,
    ) -> Result<(ApiRequest, Self), RequestError> {
        let mut given: InputFields = fields(body)?;
        let mut input = given.take_items()?;
        let (conversation, earlier) =
            store.expand(given.previous_response_id.as_deref(), &mut input, account)?;
        let (request, offered) = read_request(body, &earlier, &input)?;
        let response = ResponseObject {
            // The call's id will not do, since the client chooses it and logs show it.
            id: call.ids.fresh("resp"),
            object: "response",
            created_at: call.created,
            model: call.model,
            status: Status::InProgress,
            error: None,
            incomplete_details: None,
            output: Vec::new(),
            usage: None,
            settings: settings(body),
        };
        let storing = (given.store != Some(false)).then_some((store, conversation));
        Ok((
            request,
            Self {
                response,
                ids: call.ids,
                offered,
                custom_arguments: String::new(),
                storing,
                events: Vec::new(),
                sequence_number: 0,
            },
        ))
    }

    /// Counts the response's settings several times, since each event that holds the whole response copies them.
    fn kept_bytes(&self) -> usize {
        let conversation = self.storing.as_ref().map_or(0, |(_, conversation)| conversation.bytes());
        conversation + 3 * self.response.settings.values().map(tree_bytes).sum::<usize>()
    }

    fn response(mut self, answers: Vec<Delta>, usage: Usage) -> ResponseObject {
        for answer in answers {
            self.events(answer);
        }
        self.last_events(Ok(usage));
        self.response
    }

    fn events(&mut self, delta: Delta) -> Vec<Event> {
        self.begin();
        for piece in delta.pieces {
            self.write(piece);
        }
        if let Some(finish) = delta.finish {
            let is_cut = finish == Finish::Length;
            self.response.status = if is_cut { Status::Incomplete } else { Status::Completed };
            self.response.incomplete_details = is_cut.then(|| json!({"reason": "max_output_tokens"}));
            self.close(self.response.status);
        }
        take(&mut self.events)
    }

    fn idle_events(&mut self) -> Vec<Event> {
        if self.sequence_number == 0 {
            self.begin();
        } else {
            self.emit_response("in_progress");
        }
        take(&mut self.events)
    }

    fn last_events(&mut self, outcome: Result<Usage, ApiError>) -> Vec<Event> {
        self.begin();
        match outcome {
            Ok(usage) => {
                self.response.usage = Some(usage.into());
                // A client may refer to the response as soon as it has the last event.
                self.store();
                self.emit_response(if self.response.status == Status::Completed {
                    "completed"
                } else {
                    "incomplete"
                });
            }
            Err(ApiError { error, .. }) => {
                // The SDK raises on the `error` key, and agents watch for the failed response.
                let fields = json!({"message": error.message, "code": error.code, "param": error.param, "error": error});
                self.emit("error", fields);
                self.response.status = Status::Failed;
                self.response.error = Some(json!({"code": "server_error", "message": error.message}));
                self.emit_response("failed");
            }
        }
        take(&mut self.events)
    }
}
