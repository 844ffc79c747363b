//! Messages as clients send them, put into the form that chat templates expect.

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::python::dumps;
use super::tools::Tools;
use crate::error::{RequestError, brief, invalid};

/// What the APIs call a part that is text.
const TEXT_PARTS: [&str; 6] =
    ["text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text"];

pub struct Conversation {
    /// In OpenAI's shape, with `content` always a string and the arguments of calls parsed.
    pub messages: Vec<Value>,
    pub tools: Tools,
    pub ending: Ending,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

/// Where the prompt leaves the model.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// At the start of a new assistant message.
    NewTurn,
    /// Inside the last message.
    Continue,
    /// After the last message.
    Closed,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
    LatestReminder,
}

/// The keys of a message that the server reads. Others reach the template as they are.
#[derive(Deserialize, ToSchema)]
pub struct Message {
    role: Role,
    content: Option<Content>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<PastCall>>,
}

#[derive(Deserialize, ToSchema)]
struct PastCall {
    function: PastFunction,
}

#[derive(Deserialize, ToSchema)]
struct PastFunction {
    name: String,
    /// JSON text, or the object itself.
    arguments: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of text parts")]
pub enum Content {
    Text(String),
    Parts(Vec<Part>),
    /// A tool's result that its caller has not turned into text.
    #[schema(value_type = Object)]
    Data(Value),
}

#[derive(Deserialize, ToSchema)]
pub struct Part {
    r#type: String,
    #[serde(alias = "refusal")]
    text: Option<String>,
    /// Of a reference to a tool.
    tool_name: Option<String>,
}

impl Content {
    /// `field` is where it is in the request. Parts are joined by newlines.
    pub fn text(self, field: &str, role: Role) -> Result<String, RequestError> {
        let text = |(index, Part { r#type: kind, text, tool_name })| {
            let field = format!("{field}[{index}]");
            if !TEXT_PARTS.contains(&kind.as_str()) {
                // An agent sends its history again and again, so refusing a result would end its session.
                let note = || format!("[{} left out: this model takes only text]", brief(&kind));
                return if role == Role::Tool {
                    Ok(tool_name.unwrap_or_else(note))
                } else {
                    Err(Self::not_text(field, &kind))
                };
            }
            text.ok_or_else(|| invalid(field, "expected `text`"))
        };
        match self {
            Self::Text(text) => Ok(text),
            Self::Parts(parts) => {
                Ok(parts.into_iter().enumerate().map(text).collect::<Result<Vec<_>, _>>()?.join("\n"))
            }
            Self::Data(data) if role == Role::Tool => Ok(dumps(&data)),
            Self::Data(_) => Err(invalid(field, "expected a string or a list of text parts")),
        }
    }

    /// The error for an image, a sound, a file or anything else that is not text.
    pub fn not_text(field: String, kind: &str) -> RequestError {
        invalid(field, format!("this model takes only text, so {:?} is not supported", brief(kind)))
    }
}

impl Message {
    /// `sent` is the same message as JSON. Its keys keep their order.
    pub fn normalise(self, field: &str, sent: &Value) -> Result<Value, RequestError> {
        let mut message = sent.as_object().cloned().ok_or_else(|| invalid(field, "expected an object"))?;
        // SDKs send back their own reply objects with every unset key null. Templates test for presence.
        message.retain(|key, value| !value.is_null() || key == "content");
        let content = match self.content {
            Some(content) => content.text(&format!("{field}.content"), self.role)?,
            None if matches!(self.role, Role::Assistant | Role::Tool) => String::new(),
            None => {
                return Err(invalid(format!("{field}.content"), "expected a string or a list of text parts"));
            }
        };
        message.insert("content".into(), content.into());

        let thoughts = [self.reasoning, self.reasoning_content].into_iter().flatten();
        if let Some(thinking) = thoughts.min_by_key(String::is_empty) {
            message.insert("reasoning".into(), thinking.clone().into());
            message.insert("reasoning_content".into(), thinking.into());
        }
        let calls = self.tool_calls.unwrap_or_default();
        if calls.is_empty() {
            message.shift_remove("tool_calls");
        }
        for (index, PastCall { function: PastFunction { name, arguments } }) in calls.into_iter().enumerate()
        {
            let function = message["tool_calls"][index].get_mut("function").and_then(Value::as_object_mut);
            let function = function
                .ok_or_else(|| invalid(format!("{field}.tool_calls[{index}]"), "expected an object"))?;
            function.insert("name".into(), name.into());
            function.insert("arguments".into(), Conversation::arguments(arguments.unwrap_or_default()));
        }
        Ok(message.into())
    }
}

impl Conversation {
    /// APIs have a call's arguments as JSON text, and templates expect the object. Text that is no
    /// object, as after a call that was cut short, stays text.
    pub fn arguments(sent: Value) -> Value {
        match sent.as_str().map(str::trim) {
            Some("") => Map::new().into(),
            Some(text) => serde_json::from_str(text).map(Value::Object).unwrap_or(sent),
            None if sent.is_null() => Map::new().into(),
            None => sent,
        }
    }
}
