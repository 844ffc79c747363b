//! Calls as a Python list, which Llama 3.2 writes. Some models put markers around it:
//!
//! ```text
//! [weather(city="Oslo", hourly=True), time()]
//! ```
//!
//! Without a marker, a list holds calls only if it starts with the name of a tool that may be called.

use std::mem::take;
use std::sync::Arc;

use super::held::CallGrammar;
use super::lenient_json::{End, LenientJson};
use super::{CallSyntax, PastCall, Reader, find};
use crate::chat::parser::Output;
use crate::chat::python::dumps;
use crate::chat::tools::Tool;
use crate::structure::Notation;
use crate::structure::lark::literal;

const STARTS: [&str; 2] = ["<|python_start|>", "<|tool_call_start|>"];
const ENDS: [&str; 2] = ["<|python_end|>", "<|tool_call_end|>"];
/// These end an argument's name, or show that a value has none.
const NOT_IN_NAMES: &str = "=,()[]{}<\"'";

pub static PYTHONIC: CallSyntax = CallSyntax {
    names: &["pythonic", "llama4_pythonic", "lfm2"],
    openings: &[STARTS[0], STARTS[1], "["],
    tokens: &[STARTS[0], STARTS[1], ENDS[0], ENDS[1]],
    read: |opening, tools| {
        Box::new(Pythonic {
            tools,
            is_marked: opening != "[",
            is_open: false,
            has_call: false,
            word: String::new(),
            call: None,
        })
    },
    write,
    grammar,
};

fn write(calls: &[PastCall]) -> String {
    let call = |PastCall { name, arguments }: &PastCall| {
        let arguments: Vec<_> =
            arguments.iter().map(|(key, value)| format!("{key}={}", dumps(value))).collect();
        format!("{name}({})", arguments.join(", "))
    };
    format!("[{}]", calls.iter().map(call).collect::<Vec<_>>().join(", "))
}

fn grammar(mut grammar: CallGrammar) -> Result<String, String> {
    const ARGUMENTS: Notation = Notation {
        separator: "/, ?/",
        not_in_names: NOT_IN_NAMES,
        property: |rules, name, value| {
            Ok(format!("{} {}", rules.lark.terminal(&format!(r#"{name} "=""#)), rules.value(value)))
        },
    };
    let (mut firsts, mut calls) = (Vec::new(), Vec::new());
    for tool in grammar.tools {
        let arguments = tool.rules(grammar.lark).with_python_literals().properties(&ARGUMENTS)?;
        let head = literal(&format!("{}(", tool.name));
        firsts.push(format!(r#"{} {arguments} ")""#, grammar.opening(&format!(r#""[" /\s{{0,4}}/ {head}"#))));
        calls.push(format!(r#"{head} {arguments} ")""#));
    }
    let call = grammar.lark.rule(&calls.join(" | "));
    let rest = format!(r#"{} "]""#, grammar.more(&format!("/, ?/ {call}")));
    let marked = STARTS.into_iter().zip(ENDS).map(|(start, end)| {
        format!(r#"{} "[" {call} {rest} {}?"#, grammar.opening(&literal(start)), literal(end))
    });
    Ok(format!("({}) {rest} | {}", firsts.join(" | "), marked.collect::<Vec<_>>().join(" | ")))
}

struct Pythonic {
    tools: Arc<[Tool]>,
    is_marked: bool,
    /// Whether the list's bracket is open.
    is_open: bool,
    has_call: bool,
    /// The marker or the name that is being read.
    word: String,
    call: Option<Call>,
}

struct Call {
    name: String,
    arguments: usize,
    value: Option<LenientJson>,
}

impl Reader for Pythonic {
    fn push(&mut self, character: char, out: &mut Output) -> Option<usize> {
        let Some(call) = &mut self.call else { return self.between_calls(character, out) };
        if let Some(value) = &mut call.value {
            let mut written = String::new();
            let end = value.push(character, &mut written);
            out.arguments(written);
            call.value.take_if(|_| end.is_some());
            if end != Some(End::Before) {
                return None;
            }
        }
        let word = self.word.trim().to_owned();
        match character {
            _ if !NOT_IN_NAMES.contains(character) => self.word.push(character),
            '=' => self.begin_value(Some(&word), out),
            ',' | '}' if word.is_empty() => {}
            ')' | ']' | '<' if word.is_empty() => {
                self.finish(out);
                if character != ')' {
                    out.hold(character);
                    return self.between_calls(character, out);
                }
            }
            _ => {
                self.begin_value(None, out);
                return word.chars().chain([character]).find_map(|character| self.push(character, out));
            }
        }
        None
    }

    fn finish(&mut self, out: &mut Output) {
        if self.call.is_some() && !self.word.trim().is_empty() {
            self.push(',', out);
        }
        if let Some(Call { value, .. }) = self.call.take() {
            let mut written = String::new();
            let is_whole = value.is_none_or(|mut value| value.finish(&mut written));
            out.arguments(written + "}");
            out.end_call(is_whole);
            self.word.clear();
        } else if self.has_call && self.word.is_empty() {
            out.settle();
        }
    }
}

impl Pythonic {
    fn between_calls(&mut self, character: char, out: &mut Output) -> Option<usize> {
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
                out.settle();
                return None;
            }
            _ => {}
        }
        let takes_call = self.is_open || self.is_marked && !self.has_call;
        let takes_any_name = self.is_marked || self.has_call;
        let is_plain = |name: &str| name.chars().all(|it| it.is_alphanumeric() || "_.-".contains(it));
        if character == '('
            && takes_call
            && (find(&self.tools, &self.word).is_some()
                || takes_any_name && !self.word.is_empty() && is_plain(&self.word))
        {
            out.begin_call(self.word.clone());
            (self.call, self.has_call) =
                (Some(Call { name: take(&mut self.word), arguments: 0, value: None }), true);
            return None;
        }
        self.word.push(character);
        let word = self.word.as_str();
        if ENDS.contains(&word) && self.has_call {
            out.settle();
            return Some(0);
        }
        if STARTS.contains(&word) {
            self.word.clear();
            return None;
        }
        let may_be_marker = STARTS.iter().chain(&ENDS).any(|marker| marker.starts_with(word));
        let may_be_name =
            takes_any_name && is_plain(word) || self.tools.iter().any(|tool| tool.name.starts_with(word));
        (!(may_be_marker || may_be_name && takes_call)).then_some(word.len())
    }

    /// An argument without a name takes the one that its place has in the tool's schema.
    fn begin_value(&mut self, name: Option<&str>, out: &mut Output) {
        let call = self.call.as_mut().expect("a call is open");
        let by_place =
            find(&self.tools, &call.name).and_then(|tool| tool.parameter_names().nth(call.arguments));
        out.key(name.or(by_place.map(String::as_str)).unwrap_or(&call.arguments.to_string()));
        (call.value, call.arguments) = (Some(LenientJson::default()), call.arguments + 1);
        self.word.clear();
    }
}
