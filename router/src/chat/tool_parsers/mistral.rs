//! Mistral's two forms. Mistral 7B v0.3 and Nemo write a list, and later models repeat the marker for each call:
//!
//! ```text
//! [TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]
//! [TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}
//! ```
//!
//! The id is optional in both forms. The reader drops it, since the server gives each call an id of its own.

use std::sync::Arc;

use serde_json::{Value, json};

use super::call_grammar::{CallGrammar, CallStart};
use super::readers::CallReader;
use super::readers::json::JsonReader;
use super::readers::lenient_json::{LenientJson, ValueEnd};
use super::syntax::{CallSyntax, HistoryCall};
use crate::chat::output::ParsedOutput;
use crate::chat::python::dumps;
use crate::chat::tools::Tool;
use crate::structured_output::lark::literal;

const MARKER: &str = "[TOOL_CALLS]";
const CALL_ID: &str = "[CALL_ID]";
const ARGS: &str = "[ARGS]";
/// The terminal for an id that the model makes up.
const ID: &str = "/[a-zA-Z0-9]{1,9}/";
/// The longest text after the marker that is still taken for a name and an id.
const MAX_HEAD_BYTES: usize = 512;

pub static MISTRAL: CallSyntax = CallSyntax {
    names: &["mistral"],
    openings: &[MARKER],
    tokens: &[MARKER, CALL_ID, ARGS],
    read: |_, tools| Box::new(MistralReader::Marker { tools, read_bytes: 0 }),
    write,
    grammar,
};

fn write(calls: &[HistoryCall]) -> String {
    let call = |HistoryCall { name, arguments }: &HistoryCall| json!({"name": name, "arguments": arguments});
    format!("{MARKER}{}", dumps(&calls.iter().map(call).collect::<Value>()))
}

/// Allows both forms, so that each model can write the one that it was trained on.
fn grammar(mut grammar: CallGrammar) -> Result<Vec<CallStart>, String> {
    let end = grammar.lark.terminal(&format!(r#"(/, ?"id": ?"/ {ID} "\"")? "}}""#));
    let listed = grammar.any_call(|lark, tool| {
        let name = literal(&format!("\"{}\"", tool.name));
        let head = lark.terminal(&format!(r#"/\{{"name": ?/ {name} /, ?"arguments": ?/"#));
        Ok(format!("{head} {} {end}", tool.rules(lark).json()?))
    })?;
    let named = grammar.any_call(|lark, tool| {
        let head = lark.terminal(&format!(r#"{} ("{CALL_ID}" {ID})? "{ARGS}""#, literal(&tool.name)));
        Ok(format!("{head} {}", tool.rules(lark).json()?))
    })?;
    let list = format!(r#"/ ?\[/ {listed} {} "]""#, grammar.more(&format!("/, ?/ {listed}")));
    let series = format!("{named} {}", grammar.more(&format!("{} {named}", literal(MARKER))));
    Ok(vec![grammar.start(&literal(MARKER), &format!("{list} | {series}"))])
}

/// Reads what follows one marker: a list of calls, or a single call that starts with its name.
enum MistralReader {
    /// Nothing has come but the marker and blanks. `read_bytes` counts the marker's bytes.
    Marker {
        tools: Arc<[Tool]>,
        read_bytes: usize,
    },
    List(Box<JsonReader>),
    /// The name and the id, with their markers, as far as they have come.
    Head(String),
    Arguments(LenientJson),
    /// The arguments have ended, and the next character shows whether they were all read.
    Closed {
        is_whole: bool,
    },
}

impl CallReader for MistralReader {
    fn push(&mut self, character: char, out: &mut ParsedOutput) -> Option<usize> {
        match self {
            Self::Marker { .. } if character.is_whitespace() => {}
            Self::Marker { read_bytes, .. } if *read_bytes < MARKER.len() => *read_bytes += 1,
            Self::Marker { tools, .. } => {
                *self = match character {
                    '[' | '{' => Self::List(Box::new(JsonReader::new(tools.clone(), &[], &["]"]))),
                    _ => Self::Head(String::new()),
                };
                return self.push(character, out);
            }
            Self::List(reader) => return reader.push(character, out),
            Self::Head(head) => match head.trim_end().strip_suffix(ARGS) {
                Some(start) if character == '{' => {
                    let name = start.split_once(CALL_ID).map_or(start, |(name, _)| name);
                    out.begin_call(name.trim_end().into());
                    out.commit(0);
                    let mut arguments = LenientJson::default();
                    arguments.push('{', &mut String::new());
                    *self = Self::Arguments(arguments);
                }
                _ => {
                    head.push(character);
                    if head.ends_with(MARKER) {
                        return Some(MARKER.len());
                    } else if head.len() > MAX_HEAD_BYTES {
                        return Some(head.len());
                    }
                }
            },
            Self::Arguments(arguments) => {
                let mut written = String::new();
                let end = arguments.push(character, &mut written);
                if end.is_some() {
                    *self = Self::Closed { is_whole: arguments.finish(&mut written) };
                }
                out.arguments(written);
                if end == Some(ValueEnd::Before) {
                    return self.push(character, out);
                }
                out.commit(0);
            }
            Self::Closed { is_whole } => {
                // Text that is stuck to the last bracket shows that the bracket was part of a string.
                out.end_call(*is_whole && (character.is_whitespace() || "[<".contains(character)));
                return Some(character.len_utf8());
            }
        }
        None
    }

    fn finish(&mut self, out: &mut ParsedOutput) {
        match self {
            Self::Marker { .. } | Self::Head(_) => {}
            Self::List(reader) => reader.finish(out),
            Self::Arguments(arguments) => {
                let mut written = String::new();
                let is_whole = arguments.finish(&mut written);
                out.arguments(written);
                out.end_call(is_whole);
            }
            Self::Closed { is_whole } => out.end_call(*is_whole),
        }
    }
}
