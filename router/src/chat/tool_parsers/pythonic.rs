//! Calls as a Python list, which Llama 3.2 writes. Some models put markers around it:
//!
//! ```text
//! [weather(city="Oslo", hourly=True), time()]
//! ```
//!
//! Without a marker, a list holds calls only if it starts with the name of a tool that may be called.

use std::sync::Arc;

use serde_json::Value;

use super::call_grammar::{CallGrammar, CallStart};
use super::readers::CallReader;
use super::readers::lenient_json::{LenientJson, ValueEnd};
use super::readers::unmarked::{CallHead, CallVerdict, UnmarkedReader, names};
use super::syntax::{CallSyntax, HistoryCall};
use crate::chat::output::ParsedOutput;
use crate::chat::python::dumps;
use crate::chat::tools::{Tool, find_tool};
use crate::structured_output::Notation;
use crate::structured_output::lark::literal;
use crate::structured_output::parts::types;

const STARTS: [&str; 2] = ["<|python_start|>", "<|tool_call_start|>"];
const ENDS: [&str; 2] = ["<|python_end|>", "<|tool_call_end|>"];
/// The characters that end an argument's name, or show that a value has no name.
const NOT_IN_NAMES: &str = "=:,()[]{}<#\"'";
const HEAD: CallHead = CallHead { wrapping: &[], before: &[&["[ "]], after: &[&[" ("]] };
/// The longest text that is still taken for a possible Markdown link.
const MAX_LINK_BYTES: usize = 512;

pub static PYTHONIC: CallSyntax = CallSyntax {
    names: &["pythonic", "llama4_pythonic", "lfm2"],
    openings: &[STARTS[0], STARTS[1], "["],
    tokens: &[STARTS[0], STARTS[1], ENDS[0], ENDS[1]],
    read: |opening, tools| {
        let reader = PythonicReader {
            tools: tools.clone(),
            is_open: false,
            has_call: false,
            word: String::new(),
            call: None,
        };
        if opening == "[" { UnmarkedReader::around(Box::new(reader), tools, judge) } else { Box::new(reader) }
    },
    write,
    grammar,
};

/// Tells a call from text. A link such as `[run(1)](https://example.com)` starts as a call does, but has no keyword and
/// no string.
fn judge(start: &str, tools: &[Tool]) -> CallVerdict {
    let verdict = HEAD.judge(start, names(tools));
    let arguments = start.split_once('(').map_or("", |(_, arguments)| arguments);
    match arguments.find(['=', '"', '\'', '\n', ']']).map(|at| &arguments[at..]) {
        _ if verdict != CallVerdict::Call || start.len() > MAX_LINK_BYTES => verdict,
        None | Some("]") => CallVerdict::Undecided,
        Some("](") => CallVerdict::Text,
        Some(_) => CallVerdict::Call,
    }
}

fn write(calls: &[HistoryCall]) -> String {
    let call = |HistoryCall { name, arguments }: &HistoryCall| {
        let arguments: Vec<_> =
            arguments.iter().map(|(key, value)| format!("{key}={}", dumps(value))).collect();
        format!("{name}({})", arguments.join(", "))
    };
    format!("[{}]", calls.iter().map(call).collect::<Vec<_>>().join(", "))
}

fn grammar(mut grammar: CallGrammar) -> Result<Vec<CallStart>, String> {
    const ARGUMENTS: Notation = Notation {
        separator: "/, ?/",
        not_in_names: NOT_IN_NAMES,
        property: |rules, name, value| {
            Ok(format!("{} {}", rules.lark.terminal(&format!(r#"{name} "=""#)), rules.value(value)))
        },
    };
    let mut firsts = Vec::new();
    let mut calls = Vec::new();
    for tool in grammar.tools {
        let arguments = tool.rules(grammar.lark).with_python_literals().properties(&ARGUMENTS)?;
        firsts.push((HEAD.terminal(&tool.name), format!(r#"{arguments} ")""#)));
        calls.push(format!(r#"{} {arguments} ")""#, literal(&format!("{}(", tool.name))));
    }
    let call = grammar.lark.rule(&calls.join(" | "));
    let rest = format!(r#"{} "]""#, grammar.more(&format!("/, ?/ {call}")));
    let bare = firsts.into_iter().map(|(head, first)| (head, format!("{first} {rest}")));
    let marked = STARTS.into_iter().zip(ENDS);
    let marked =
        marked.map(|(start, end)| (literal(start), format!(r#""[" {call} {rest} {}?"#, literal(end))));
    Ok(bare.chain(marked).map(|(trigger, rest)| grammar.start(&trigger, &rest)).collect())
}

struct PythonicReader {
    tools: Arc<[Tool]>,
    /// Whether the list's bracket is open.
    is_open: bool,
    has_call: bool,
    /// The marker or the name that is being read.
    word: String,
    call: Option<PythonCall>,
}

#[derive(Default)]
struct PythonCall {
    name: String,
    arguments: usize,
    value: Option<LenientJson>,
    /// The JSON of a dictionary that stands for the arguments themselves, while it is being read.
    unpacked: Option<String>,
    is_damaged: bool,
}

impl CallReader for PythonicReader {
    fn push(&mut self, character: char, out: &mut ParsedOutput) -> Option<usize> {
        let Some(call) = &mut self.call else { return self.between_calls(character, out) };
        if let Some(value) = &mut call.value {
            let mut written = String::new();
            let end = value.push(character, &mut written);
            call.write(written, out);
            if end.is_some() {
                call.end_value(out);
            }
            if end != Some(ValueEnd::Before) {
                out.commit(0);
                return None;
            }
            call.is_damaged |= !character.is_whitespace() && !",)]}<#".contains(character);
        }
        // A `]` or a `<` may belong to what follows the call.
        out.commit(usize::from("]<".contains(character)));
        if self.word == "#" {
            self.word.retain(|_| character != '\n');
            return None;
        }
        let word = self.word.trim().to_owned();
        match character {
            _ if !NOT_IN_NAMES.contains(character) => self.word.push(character),
            '=' | ':' => self.begin_value(Some(&word), out),
            '#' if word.is_empty() => self.word = "#".into(),
            ',' | '}' if word.is_empty() => {}
            ')' | ']' | '<' if word.is_empty() => {
                self.end_call(out);
                if character != ')' {
                    return self.between_calls(character, out);
                }
            }
            '{' if word == "**" || word.is_empty() && !self.takes_object() => {
                self.word.clear();
                let call = self.call.as_mut()?;
                call.value = Some(LenientJson::python());
                call.unpacked = Some(String::new());
                return self.push(character, out);
            }
            _ => {
                self.begin_value(None, out);
                return self.replay(&format!("{word}{character}"), out);
            }
        }
        None
    }

    fn finish(&mut self, out: &mut ParsedOutput) {
        if self.call.is_some() && !self.word.trim().is_empty() {
            self.push(',', out);
        }
        self.end_call(out);
        if self.has_call && self.word.is_empty() {
            out.commit(0);
        }
    }
}

impl PythonicReader {
    fn between_calls(&mut self, character: char, out: &mut ParsedOutput) -> Option<usize> {
        match character {
            _ if !self.word.is_empty() => {}
            _ if character.is_whitespace() => return None,
            ',' if self.is_open && self.has_call => return None,
            '[' if !self.is_open && !self.has_call => {
                self.is_open = true;
                return None;
            }
            ']' if self.is_open && self.has_call => {
                self.is_open = false;
                out.commit(0);
                return None;
            }
            _ => {}
        }
        let takes_call = self.is_open || !self.has_call;
        let is_plain = |name: &str| name.chars().all(|it| it.is_alphanumeric() || "_.-".contains(it));
        let name = self.word.trim_end();
        if character == '('
            && takes_call
            && !name.is_empty()
            && (is_plain(name) || find_tool(&self.tools, name).is_some())
        {
            out.begin_call(name.into());
            out.commit(0);
            self.call = Some(PythonCall { name: name.into(), ..PythonCall::default() });
            self.has_call = true;
            self.word.clear();
            return None;
        }
        self.word.push(character);
        let word = self.word.as_str();
        if ENDS.contains(&word) && self.has_call {
            out.commit(0);
            return Some(0);
        }
        if STARTS.contains(&word) {
            self.word.clear();
            return None;
        }
        let may_be_marker = STARTS.iter().chain(&ENDS).any(|marker| marker.starts_with(word));
        let name = word.trim_end();
        let may_be_name = is_plain(name) || self.tools.iter().any(|tool| tool.name.starts_with(name));
        (!(may_be_marker || may_be_name && takes_call)).then_some(word.len())
    }

    /// Returns the tool, and the parameter that an argument without a name would be for.
    fn next_parameter(&self) -> Option<(&Tool, &String)> {
        let call = self.call.as_ref()?;
        let tool = find_tool(&self.tools, &call.name)?;
        Some((tool, tool.parameter_names().nth(call.arguments)?))
    }

    fn takes_object(&self) -> bool {
        self.next_parameter()
            .is_some_and(|(tool, name)| types(&tool.parameters, tool.parameter(name)).contains("object"))
    }

    fn begin_value(&mut self, name: Option<&str>, out: &mut ParsedOutput) {
        let name = name.or(self.next_parameter().map(|(_, name)| name.as_str())).map(String::from);
        let call = self.call.as_mut().expect("a call is open");
        call.is_damaged |= name.is_none();
        out.key(&name.unwrap_or_else(|| call.arguments.to_string()));
        call.value = Some(LenientJson::python());
        call.arguments += 1;
        self.word.clear();
    }

    fn end_call(&mut self, out: &mut ParsedOutput) {
        let Some(mut call) = self.call.take() else { return };
        call.end_value(out);
        out.arguments('}');
        out.end_call(!call.is_damaged);
        self.word.clear();
    }
}

impl PythonCall {
    fn write(&mut self, json: String, out: &mut ParsedOutput) {
        match &mut self.unpacked {
            Some(unpacked) => *unpacked += &json,
            None => out.arguments(json),
        }
    }

    fn end_value(&mut self, out: &mut ParsedOutput) {
        let Some(mut value) = self.value.take() else { return };
        let mut written = String::new();
        self.is_damaged |= !value.finish(&mut written);
        self.write(written, out);
        match self.unpacked.take().map(|json| json.parse()) {
            Some(Ok(Value::Object(arguments))) => out.members(&arguments),
            unpacked => self.is_damaged |= unpacked.is_some(),
        }
    }
}
