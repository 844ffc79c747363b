//! Rewrites what a template would drop or refuse into what it can show. A conversation that it can show
//! whole is left as it is.

use std::collections::HashMap;
use std::mem::take;

use serde_json::{Value, json};

use super::capabilities::{Capabilities, SystemPlace};
use crate::chat::conversation::{Conversation, calls, content, enclose, paragraphs};
use crate::chat::python::dumps;
use crate::chat::tool_parsers::{CallSyntax, HistoryCall};

/// How many letters or digits a call id has, for a template that refuses long ones.
const SHORT_ID_LENGTH: usize = 9;
/// The assistant's answer to tool results, for a template that demands one before the user speaks again.
const ANSWER_TO_RESULTS: &str = "Noted.";

impl Capabilities {
    pub fn adapt(&self, conversation: &mut Conversation, syntax: &CallSyntax) {
        if self.omits_tools {
            conversation.instruct(&describe(&conversation.tools.shown, syntax));
        }
        let mut messages = take(&mut conversation.messages);
        if self.one_call_per_message && !self.omits_calls {
            messages = messages.chunk_by(|_, next| next["role"] == "tool").flat_map(one_call_each).collect();
        }
        if self.needs_short_ids {
            messages.iter_mut().for_each(shorten_ids);
        }
        if self.needs_text_apart {
            messages = messages.into_iter().flat_map(text_apart).collect();
        }
        for message in messages.iter_mut().filter(|message| !calls(message).is_empty()) {
            self.adapt_calls(message, syntax);
        }
        // Many templates demand that user and assistant take turns, so a message that becomes the user's
        // is joined to its neighbours.
        let mut joins_next = false;
        for (index, mut message) in messages.into_iter().enumerate() {
            let is_system = message["role"] == "system";
            let last = conversation.messages.last_mut();
            let follows_system = last.as_ref().is_some_and(|last| last["role"] == "system");
            let is_moved = match self.system {
                _ if message["role"] == "tool" => self.omits_results,
                SystemPlace::Anywhere => false,
                SystemPlace::First => is_system && index > 0,
                SystemPlace::Nowhere => is_system,
            };
            if is_moved && !is_system {
                let result = enclose("<tool_response>\n", content(&message), "\n</tool_response>");
                message = json!({"role": "user", "content": result});
            } else if is_moved && !follows_system {
                message["role"] = "user".into();
            }
            let is_user = message["role"] == "user";
            let is_joined = is_moved || joins_next || is_user && self.needs_users_joined;
            match last {
                Some(last) if last["role"] == message["role"] && is_joined => append(last, content(&message)),
                Some(last) if last["role"] == "tool" && is_user && self.needs_answer_to_results => {
                    let answer = json!({"role": "assistant", "content": ANSWER_TO_RESULTS});
                    conversation.messages.extend([answer, message]);
                }
                _ => conversation.messages.push(message),
            }
            joins_next = is_moved;
        }
        let messages = &mut conversation.messages;
        if let Some(place) = missing_user(messages)
            && if place < messages.len() { self.needs_user_first } else { self.system_needs_user_last }
        {
            messages.insert(place, json!({"role": "user", "content": ""}));
        }
        if self.system_needs_user_last && messages.last().is_some_and(|last| last["role"] != "user") {
            move_system_to_last_user(messages);
        }
    }

    fn adapt_calls(&self, message: &mut Value, syntax: &CallSyntax) {
        if self.omits_calls {
            let written = (syntax.write)(&HistoryCall::all(calls(message)));
            message["content"] = paragraphs(content(message), &written).into();
            message.as_object_mut().expect("it has calls").shift_remove("tool_calls");
            return;
        }
        if self.form.null_content {
            message["content"] = Value::Null;
        }
        for call in message["tool_calls"].as_array_mut().into_iter().flatten() {
            let arguments = &mut call["function"]["arguments"];
            if self.form.text_arguments && !arguments.is_string() {
                *arguments = dumps(arguments).into();
            } else if self.needs_objects && !arguments.is_object() {
                *arguments = json!({"arguments": arguments});
            }
        }
    }
}

/// Returns the index after the leading system messages, unless the user speaks there.
pub fn missing_user(messages: &[Value]) -> Option<usize> {
    let place = messages.iter().take_while(|message| message["role"] == "system").count();
    messages.get(place).is_none_or(|first| first["role"] != "user").then_some(place)
}

/// Puts the opening system message before the user's last words. That is where the template showed it while those
/// words ended the conversation, so the prompt keeps its cached prefix.
fn move_system_to_last_user(messages: &mut Vec<Value>) {
    if let [system, rest @ ..] = &mut messages[..]
        && system["role"] == "system"
        && let Some(user) = rest.iter_mut().rfind(|message| message["role"] == "user")
    {
        user["content"] = paragraphs(content(system), content(user)).into();
        messages.remove(0);
    }
}

/// Replaces the ids of a message's calls, or of its result, with short ones.
fn shorten_ids(message: &mut Value) {
    if message["role"] == "tool" {
        shorten_id(&mut message["tool_call_id"]);
    }
    for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        shorten_id(&mut call["id"]);
    }
}

/// Hashes an id that does not fit, so that a call and its result still match, in every request alike.
fn shorten_id(id: &mut Value) {
    let text = id.as_str().unwrap_or_default();
    if text.len() != SHORT_ID_LENGTH || !text.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        *id = blake3::hash(text.as_bytes()).to_hex()[..SHORT_ID_LENGTH].into();
    }
}

/// Splits a message that has both text and calls in two.
fn text_apart(mut message: Value) -> Vec<Value> {
    if calls(&message).is_empty() || content(&message).trim().is_empty() {
        return vec![message];
    }
    let text = std::mem::replace(&mut message["content"], "".into());
    vec![json!({"role": "assistant", "content": text}), message]
}

fn append(message: &mut Value, paragraph: &str) {
    if let Value::String(text) = &mut message["content"] {
        text.extend(["\n\n", paragraph]);
    }
}

/// Splits an assistant message and its results into one exchange for each call.
fn one_call_each(turn: &[Value]) -> Vec<Value> {
    let all = calls(&turn[0]);
    if all.len() < 2 {
        return turn.into();
    }
    let places: HashMap<_, _> =
        all.iter().enumerate().map(|(place, call)| (call["id"].as_str(), place)).collect();
    let mut exchanges: Vec<_> = all
        .iter()
        .map(|call| vec![json!({"role": "assistant", "content": "", "tool_calls": [call]})])
        .collect();
    exchanges[0][0] = turn[0].clone();
    exchanges[0][0]["tool_calls"] = json!([all[0]]);
    for (index, result) in turn[1..].iter().enumerate() {
        let by_id = places.get(&result["tool_call_id"].as_str()).filter(|_| places.len() == all.len());
        exchanges[by_id.map_or(index.min(all.len() - 1), |&place| place)].push(result.clone());
    }
    exchanges.concat()
}

fn describe(tools: &[Value], syntax: &CallSyntax) -> String {
    let listed: Vec<_> = tools.iter().map(|tool| dumps(&tool["function"])).collect();
    let example = json!({"function": {"name": "function_name", "arguments": {"parameter_name": "value"}}});
    format!(
        "You can call these functions:\n{}\n\nTo call a function, answer in this form, with values taken from the \
         conversation:\n{}\nIts result comes back between <tool_response> tags. If no function is needed, answer in \
         plain text.",
        listed.join("\n"),
        (syntax.write)(&HistoryCall::all(&[example])),
    )
}
