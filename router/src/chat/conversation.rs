//! Messages as clients send them, put into the form that chat templates expect.

use serde_json::{Map, Value};

use crate::error::{RequestError, invalid};

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Option<Vec<Value>>,
    pub add_generation_prompt: bool,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

impl Conversation {
    /// Checks each message. Keys keep their order, and unknown ones reach the template.
    pub fn messages(messages: Vec<Map<String, Value>>) -> Result<Vec<Value>, RequestError> {
        if messages.is_empty() {
            return Err(invalid("messages", "expected at least one message"));
        }
        messages
            .into_iter()
            .enumerate()
            .map(|(index, message)| normalise(&format!("messages[{index}]"), message))
            .collect()
    }
}

fn normalise(field: &str, mut message: Map<String, Value>) -> Result<Value, RequestError> {
    // SDKs send back their own reply objects with every unset key null. Templates test for presence.
    message.retain(|key, value| !value.is_null() || key == "content");
    let role = message
        .get("role")
        .and_then(Value::as_str)
        .and_then(|role| ROLES.into_iter().find(|known| *known == role));
    let role = role
        .ok_or_else(|| invalid(format!("{field}.role"), format!("expected one of {}", ROLES.join(", "))))?;
    if role == "developer" {
        // OpenAI's newer name. Templates drop a role that they do not know.
        message.insert("role".into(), "system".into());
    }

    let content = match message.get_mut("content").map(Value::take) {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => join_parts(field, &parts)?,
        None | Some(Value::Null) if role == "assistant" => String::new(),
        _ => return Err(invalid(format!("{field}.content"), "expected a string or a list of text parts")),
    };
    message.insert("content".into(), content.into());

    if let Some(thinking) = message.get("reasoning").or(message.get("reasoning_content")).cloned() {
        message.insert("reasoning".into(), thinking.clone());
        message.insert("reasoning_content".into(), thinking);
    }
    match message.get_mut("tool_calls") {
        None => {}
        Some(Value::Array(calls)) if calls.is_empty() => drop(message.shift_remove("tool_calls")),
        Some(Value::Array(calls)) => calls.iter_mut().for_each(parse_arguments),
        Some(_) => return Err(invalid(format!("{field}.tool_calls"), "expected a list")),
    }
    Ok(message.into())
}

fn join_parts(field: &str, parts: &[Value]) -> Result<String, RequestError> {
    let texts =
        parts.iter().enumerate().map(|(index, part)| match (part["type"].as_str(), part["text"].as_str()) {
            (Some("text"), Some(text)) => Ok(text),
            _ => Err(invalid(
                format!("{field}.content[{index}]"),
                "only parts of the type \"text\" are supported",
            )),
        });
    Ok(texts.collect::<Result<Vec<_>, _>>()?.join("\n"))
}

/// The API has a call's arguments as JSON text, and templates expect the object.
fn parse_arguments(call: &mut Value) {
    if let Some(arguments) = call.pointer_mut("/function/arguments")
        && let Some(Ok(object)) = arguments.as_str().map(serde_json::from_str::<Map<_, _>>)
    {
        *arguments = object.into();
    }
}
