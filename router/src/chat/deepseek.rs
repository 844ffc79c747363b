//! DeepSeek V4's prompt format, which its checkpoint gives as a program and not as a template.

use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value;

use super::calls::{DSML, PastCall};
use super::conversation::{Conversation, Ending, calls, content, enclose};
use super::python::dumps;

const BEGIN: &str = "<｜begin▁of▁sentence｜>";
pub const END: &str = "<｜end▁of▁sentence｜>";
const USER: &str = "<｜User｜>";
const ASSISTANT: &str = "<｜Assistant｜>";
const REMINDER: &str = "<｜latest_reminder｜>";
pub const ROLE_MARKERS: [&str; 5] = [BEGIN, END, USER, ASSISTANT, REMINDER];

#[derive(Deserialize)]
struct Texts {
    tools_before_schemas: String,
    tools_after_schemas: String,
    response_format_before_schema: String,
    reasoning_effort_max: String,
}

static TEXTS: LazyLock<Texts> = LazyLock::new(|| {
    serde_json::from_str(include_str!("deepseek_v4.json")).expect("the file has every text")
});

enum Turn<'a> {
    System(String),
    Developer(String),
    /// Adjacent user and tool messages.
    User(Vec<String>),
    Reminder(&'a str),
    Assistant {
        reasoning: &'a str,
        said: String,
    },
}

impl Turn<'_> {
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
    let last_question = turns.iter().rposition(Turn::asks).unwrap_or(0);

    let mut prompt = String::from(BEGIN);
    if thinking && effort == Some("max") {
        prompt += &TEXTS.reasoning_effort_max;
    }
    for (index, turn) in turns.iter().enumerate() {
        let (thinks, next) = (thinking && (keeps_all || index >= last_question), turns.get(index + 1));
        match turn {
            Turn::System(text) => prompt += text,
            Turn::Developer(text) => prompt.extend([USER, text]),
            Turn::User(parts) => prompt.extend([USER, &parts.join("\n\n")]),
            Turn::Reminder(text) => prompt.extend([REMINDER, text]),
            Turn::Assistant { reasoning, said } => {
                if thinks {
                    prompt.extend([*reasoning, "</think>"]);
                }
                let is_open = next.is_none() && conversation.ending == Ending::Continue;
                prompt.extend([said.as_str(), if is_open { "" } else { END }]);
            }
        }
        let is_answered = match next {
            Some(next) => matches!(next, Turn::Assistant { .. } | Turn::Reminder(_)),
            None => conversation.ending == Ending::NewTurn,
        };
        if turn.asks() && is_answered {
            prompt.extend([ASSISTANT, if thinks { "<think>" } else { "</think>" }]);
        }
    }
    prompt
}

fn turns<'a>(conversation: &'a Conversation, schema: Option<&Value>) -> Vec<Turn<'a>> {
    let mut turns = Vec::new();
    let Conversation { messages, tools, .. } = conversation;
    // The request's own tools and format go on a leading system message.
    if messages.first().is_none_or(|first| first["role"] != "system") {
        turns.push(Turn::System(instructions(&Value::Null, &tools.shown, schema)));
    }
    for (index, message) in messages.iter().enumerate() {
        let (role, content) = (text(&message["role"]), content(message));
        let turn = match role {
            "system" if index == 0 => Turn::System(instructions(message, &tools.shown, schema)),
            // Agents put reminders there. As a turn of its own, it would leave the question without an answer's marker.
            "system" if turns.last().is_some_and(Turn::asks) => {
                Turn::User(vec![instructions(message, &[], None)])
            }
            "system" => Turn::System(instructions(message, &[], None)),
            "developer" => Turn::Developer(instructions(message, &[], None)),
            "latest_reminder" => Turn::Reminder(content),
            "assistant" => {
                let said = match calls(message) {
                    [] => content.into(),
                    calls => format!("{content}\n\n{}", (DSML.write)(&PastCall::all(calls))),
                };
                Turn::Assistant { reasoning: text(&message["reasoning_content"]), said }
            }
            "tool" => Turn::User(vec![enclose("<tool_result>", content, "</tool_result>")]),
            _ => Turn::User(vec![content.into()]),
        };
        match (turns.last_mut(), turn) {
            (Some(Turn::User(parts)), Turn::User(more)) => parts.extend(more),
            (_, turn) => turns.push(turn),
        }
    }
    turns
}

/// A message's content, tools and format. Those of the request win over its own.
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
