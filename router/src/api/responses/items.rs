//! Turns the items of a `/v1/responses` conversation into chat messages.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::input::content::{
    MessageContent, Role, describe, first_of, has_failed, legible, result, thinking_text,
};
use crate::api::input::tool_choice::qualified;
use crate::chat::Tool;
use crate::error::{RequestError, brief, invalid};

/// The text that stands for a summary which only the provider that made it can read.
const COMPACTED: &str = "[An earlier part of this conversation is not available.]";

pub struct History {
    /// Many templates take one system message only, so those at the start are joined.
    system: Vec<String>,
    messages: Vec<Value>,
    /// The assistant's items since the last message of anyone else's.
    turn: Option<MessageContent>,
}

impl History {
    pub fn new(instructions: Option<String>) -> Self {
        Self { system: Vec::from_iter(instructions), messages: Vec::new(), turn: None }
    }

    /// Adds an item. `field` is the item's path in the request, for errors.
    pub fn add(&mut self, item: &Value, field: &str) -> Result<(), RequestError> {
        if !item.is_object() {
            return Err(invalid(field, "expected an object"));
        }
        let call_id = &item["call_id"];
        let name = || {
            let name =
                item["name"].as_str().ok_or_else(|| invalid(format!("{field}.name"), "it is required"))?;
            Ok(qualified(item["namespace"].as_str(), name))
        };
        match item["type"].as_str().unwrap_or("message") {
            "message" => self.add_message(item, field)?,
            "reasoning" => self.turn().reasoning.push(thinking_text(item)),
            "function_call" => self.turn().call(call_id, &name()?, item["arguments"].clone()),
            "custom_tool_call" => self.turn().call(call_id, &name()?, json!({Tool::INPUT: item["input"]})),
            "function_call_output" | "custom_tool_call_output" => {
                self.push([result(call_id, &item["output"], has_failed(item))])
            }
            "additional_tools" => {}
            // The remaining types are the items of other providers' built-in tools.
            "compaction" | "compaction_summary" | "context_compaction" => {
                self.add_instruction(COMPACTED.into())
            }
            kind if kind.ends_with("_output") => {
                let output = if item["output"].is_null() { legible(item) } else { item["output"].clone() };
                self.push([result(first_of(item, &["call_id", "id"]), &output, has_failed(item))]);
            }
            kind if kind.ends_with("_call") && call_id.is_string() => {
                self.turn().call(call_id, kind.trim_end_matches("_call"), legible(item));
            }
            kind if kind.ends_with("_call") || kind.starts_with("mcp_") || kind == "program" => {
                self.turn().texts.push(describe(item))
            }
            kind => {
                let problem = format!(
                    "expected a message, a call, its output, reasoning or a reference, not {:?}",
                    brief(kind)
                );
                return Err(invalid(format!("{field}.type"), problem));
            }
        }
        Ok(())
    }

    pub fn into_messages(mut self) -> Vec<Value> {
        self.push([]);
        let system =
            (!self.system.is_empty()).then(|| json!({"role": "system", "content": self.system.join("\n\n")}));
        system.into_iter().chain(self.messages).collect()
    }

    fn add_message(&mut self, item: &Value, field: &str) -> Result<(), RequestError> {
        let role = Role::deserialize(&item["role"])
            .ok()
            .filter(|role| !matches!(role, Role::Tool | Role::LatestReminder));
        let role = role.ok_or_else(|| {
            invalid(format!("{field}.role"), "expected system, developer, user or assistant")
        })?;
        let content = &item["content"];
        let field = format!("{field}.content");
        if role == Role::Assistant {
            return self.turn().read(content, role, &field);
        }
        let mut parts = MessageContent::default();
        parts.read(content, role, &field)?;
        match role {
            Role::User => self.push(parts.into_messages(json!({"role": "user"}))),
            _ => self.add_instruction(parts.texts.join("\n")),
        }
        Ok(())
    }

    fn add_instruction(&mut self, text: String) {
        if self.messages.is_empty() && self.turn.is_none() {
            self.system.push(text)
        } else {
            self.push([json!({"role": "system", "content": text})])
        }
    }

    fn turn(&mut self) -> &mut MessageContent {
        self.turn.get_or_insert_default()
    }

    /// Ends the assistant's turn, and adds `messages` after it.
    fn push(&mut self, messages: impl IntoIterator<Item = Value>) {
        let turn = self.turn.take().map(|parts| parts.into_messages(json!({"role": "assistant"})));
        self.messages.extend(turn.into_iter().flatten().chain(messages));
    }
}
