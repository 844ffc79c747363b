//! A response and its output items, as JSON.

use serde::Serialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::api::output::envelope::CompletionDetails;
use crate::engine::Usage;

#[derive(Serialize, ToSchema)]
pub struct ResponseObject {
    pub id: String,
    pub object: &'static str,
    pub created_at: u64,
    pub model: String,
    pub status: Status,
    #[schema(value_type = Option<Object>)]
    pub error: Option<Value>,
    #[schema(value_type = Option<Object>)]
    pub incomplete_details: Option<Value>,
    pub output: Vec<Item>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<ResponseUsage>,
    /// The request's settings, which the response echoes.
    #[serde(flatten)]
    #[schema(ignore, value_type = Object)]
    pub settings: Map<String, Value>,
}

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Serialize, ToSchema)]
pub struct Item {
    pub id: String,
    pub status: Status,
    #[serde(flatten)]
    pub kind: ItemKind,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ItemKind {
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
    CustomToolCall {
        call_id: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace: Option<String>,
        name: String,
        input: String,
    },
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputPart {
    ReasoningText { text: String },
    OutputText { text: String, annotations: Vec<Value>, logprobs: Vec<Value> },
}

#[derive(Serialize, ToSchema)]
pub struct ResponseUsage {
    input_tokens: usize,
    input_tokens_details: InputDetails,
    output_tokens: usize,
    output_tokens_details: CompletionDetails,
    total_tokens: usize,
}

#[derive(Serialize, ToSchema)]
pub struct InputDetails {
    cached_tokens: usize,
    cache_write_tokens: usize,
}

impl ItemKind {
    /// Returns the name of the item's text events, its text so far, and the other fields of those events.
    pub fn text(&mut self) -> (&'static str, &mut String, Value) {
        match self {
            Self::FunctionCall { name, arguments, .. } => {
                ("function_call_arguments", arguments, json!({"name": name}))
            }
            Self::CustomToolCall { input, .. } => ("custom_tool_call_input", input, json!({})),
            Self::Reasoning { content, .. } | Self::Message { content, .. } => match &mut content[0] {
                OutputPart::ReasoningText { text } => ("reasoning_text", text, json!({"content_index": 0})),
                OutputPart::OutputText { text, .. } => {
                    ("output_text", text, json!({"content_index": 0, "logprobs": []}))
                }
            },
        }
    }

    pub fn parts(&mut self) -> Option<&mut Vec<OutputPart>> {
        match self {
            Self::Reasoning { content, .. } | Self::Message { content, .. } => Some(content),
            Self::FunctionCall { .. } | Self::CustomToolCall { .. } => None,
        }
    }
}

impl From<Usage> for ResponseUsage {
    fn from(usage: Usage) -> Self {
        Self {
            input_tokens: usage.prompt_tokens,
            input_tokens_details: InputDetails { cached_tokens: usage.cached_tokens, cache_write_tokens: 0 },
            output_tokens: usage.completion_tokens,
            output_tokens_details: CompletionDetails { reasoning_tokens: usage.reasoning_tokens },
            total_tokens: usage.prompt_tokens + usage.completion_tokens,
        }
    }
}

/// Returns the settings that a response echoes, from the request's `body` where it has them.
pub fn settings(body: &Value) -> Map<String, Value> {
    let Value::Object(mut settings) = json!({
        "instructions": null, "max_output_tokens": null, "max_tool_calls": null, "metadata": {},
        "parallel_tool_calls": true, "previous_response_id": null, "reasoning": null, "store": true,
        "temperature": null, "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [], "top_p": null,
    }) else {
        unreachable!("it is an object")
    };
    for (key, value) in settings.iter_mut().filter(|(key, _)| !body[key.as_str()].is_null()) {
        *value = body[key].clone();
    }
    // A request may leave out these keys of a function, and a response may not.
    let tools =
        settings["tools"].as_array_mut().into_iter().flatten().filter(|tool| tool["type"] == "function");
    for function in tools.filter_map(Value::as_object_mut) {
        function.entry("parameters").or_insert(Value::Null);
        function.entry("strict").or_insert(false.into());
    }
    settings
}
