//! DeepSeek V4's prompt format, which its checkpoint gives as a program and not as a template.

use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value;

use super::conversation::{Conversation, Ending, calls, content, enclose};
use super::python::dumps;
use super::tool_parsers::{DSML, HistoryCall};

const BEGIN: &str = "<｜begin▁of▁sentence｜>";
pub const END: &str = "<｜end▁of▁sentence｜>";
const USER: &str = "<｜User｜>";
const ASSISTANT: &str = "<｜Assistant｜>";
const REMINDER: &str = "<｜latest_reminder｜>";
pub const ROLE_MARKERS: [&str; 5] = [BEGIN, END, USER, ASSISTANT, REMINDER];

#[derive(Deserialize)]
struct PromptTexts {
    tools_before_schemas: String,
    tools_after_schemas: String,
    response_format_before_schema: String,
    reasoning_effort_max: String,
}

static TEXTS: LazyLock<PromptTexts> = LazyLock::new(|| {
    serde_json::from_str(include_str!("deepseek_v4.json")).expect("the file has every text")
});

enum PromptTurn<'a> {
    System(String),
    Developer(String),
    /// A run of adjacent user and tool messages.
    User(Vec<String>),
    Reminder(&'a str),
    Assistant {
        reasoning: &'a str,
        written: String,
    },
}

impl PromptTurn<'_> {
    fn asks(&self) -> bool {
        matches!(self, Self::User(_) | Self::Developer(_))
    }
}

pub fn render(conversation: &Conversation, schema: Option<&Value>) -> String {
    let variable = |name| conversation.variables.get(name).filter(|value| !value.is_null());
    let effort = variable("reasoning_effort").and_then(Value::as_str);
    let thinking =
        variable("enable_thinking").map_or(effort.is_some_and(|effort| effort != "none"), |on| on == true);
    // Without tools, only the thinking since the last question is kept.
    let keeps_all = !conversation.tools.shown.is_empty()
        || conversation.messages.iter().any(|each| !tools_of(each).is_empty());

    let turns = turns(conversation, schema);
    let last_question = turns.iter().rposition(PromptTurn::asks).unwrap_or(0);

    let mut prompt = String::from(BEGIN);
    if thinking && effort == Some("max") {
        prompt += &TEXTS.reasoning_effort_max;
    }
    for (index, turn) in turns.iter().enumerate() {
        let thinks = thinking && (keeps_all || index >= last_question);
        let next = turns.get(index + 1);
        match turn {
            PromptTurn::System(text) => prompt += text,
            PromptTurn::Developer(text) => prompt.extend([USER, text]),
            PromptTurn::User(parts) => prompt.extend([USER, &parts.join("\n\n")]),
            PromptTurn::Reminder(text) => prompt.extend([REMINDER, text]),
            PromptTurn::Assistant { reasoning, written } => {
                if thinks {
                    prompt.extend([*reasoning, "</think>"]);
                }
                let is_open = next.is_none() && conversation.ending == Ending::Continue;
                prompt.extend([written.as_str(), if is_open { "" } else { END }]);
            }
        }
        let is_answered = match next {
            Some(next) => matches!(next, PromptTurn::Assistant { .. } | PromptTurn::Reminder(_)),
            None => conversation.ending == Ending::NewTurn,
        };
        if turn.asks() && is_answered {
            prompt.extend([ASSISTANT, if thinks { "<think>" } else { "</think>" }]);
        }
    }
    prompt
}

fn turns<'a>(conversation: &'a Conversation, schema: Option<&Value>) -> Vec<PromptTurn<'a>> {
    let mut turns = Vec::new();
    let Conversation { messages, tools, .. } = conversation;
    // The request's own tools and format go on a leading system message.
    if messages.first().is_none_or(|first| first["role"] != "system") {
        turns.push(PromptTurn::System(instructions(&Value::Null, &tools.shown, schema)));
    }
    for (index, message) in messages.iter().enumerate() {
        let role = text(&message["role"]);
        let content = content(message);
        let turn = match role {
            "system" if index == 0 => PromptTurn::System(instructions(message, &tools.shown, schema)),
            // Agents put reminders in a system message after the question. As a turn of its own, that would leave the
            // question without an answer's marker.
            "system" if turns.last().is_some_and(PromptTurn::asks) => {
                PromptTurn::User(vec![instructions(message, &[], None)])
            }
            "system" => PromptTurn::System(instructions(message, &[], None)),
            "developer" => PromptTurn::Developer(instructions(message, &[], None)),
            "latest_reminder" => PromptTurn::Reminder(content),
            "assistant" => {
                let written = match calls(message) {
                    [] => content.into(),
                    calls => format!("{content}\n\n{}", (DSML.write)(&HistoryCall::all(calls))),
                };
                PromptTurn::Assistant { reasoning: text(&message["reasoning_content"]), written }
            }
            "tool" => PromptTurn::User(vec![enclose("<tool_result>", content, "</tool_result>")]),
            _ => PromptTurn::User(vec![content.into()]),
        };
        match (turns.last_mut(), turn) {
            (Some(PromptTurn::User(parts)), PromptTurn::User(more)) => parts.extend(more),
            (_, turn) => turns.push(turn),
        }
    }
    turns
}

/// Returns a message's content, tools and format. The request's tools and format win over the message's own.
fn instructions(message: &Value, tools: &[Value], schema: Option<&Value>) -> String {
    let mut out = content(message).to_owned();
    let tools = if tools.is_empty() { tools_of(message) } else { tools };
    if !tools.is_empty() {
        let lines: Vec<_> = tools.iter().map(|tool| dumps(&tool["function"])).collect();
        out.extend(["\n\n", &TEXTS.tools_before_schemas, &lines.join("\n"), &TEXTS.tools_after_schemas]);
    }
    if let Some(schema) = schema.or(message.get("response_format")) {
        out.extend(["\n\n", &TEXTS.response_format_before_schema, &dumps(schema)]);
    }
    out
}

fn tools_of(message: &Value) -> &[Value] {
    message["tools"].as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
