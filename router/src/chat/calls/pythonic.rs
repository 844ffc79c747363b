//! Calls as a Python list, which Llama 3.2 writes. Some models put markers around it:
//!
//! ```text
//! [weather(city="Oslo", hourly=True), time()]
//! ```
//!
//! Without a marker, a list holds calls only if it starts with the name of a tool that may be called.

use std::sync::Arc;

use serde_json::Value;

use super::held::{CallGrammar, Start};
use super::lenient_json::{End, LenientJson};
use super::unmarked::{Head, Unmarked, Verdict, names};
use super::{CallSyntax, PastCall, Reader, find};
use crate::chat::parser::Output;
use crate::chat::python::dumps;
use crate::chat::tools::Tool;
use crate::structure::Notation;
use crate::structure::lark::literal;
use crate::structure::parts::types;

const STARTS: [&str; 2] = ["<|python_start|>", "<|tool_call_start|>"];
const ENDS: [&str; 2] = ["<|python_end|>", "<|tool_call_end|>"];
/// These end an argument's name, or show that a value has none.
const NOT_IN_NAMES: &str = "=:,()[]{}<#\"'";
const HEAD: Head = Head { wrapping: &[], before: &[&["[ "]], after: &[&[" ("]] };
/// A Markdown link's text is not expected to be longer.
const MAX_LINK_BYTES: usize = 512;

pub static PYTHONIC: CallSyntax = CallSyntax {
    names: &["pythonic", "llama4_pythonic", "lfm2"],
    openings: &[STARTS[0], STARTS[1], "["],
    tokens: &[STARTS[0], STARTS[1], ENDS[0], ENDS[1]],
    read: |opening, tools| {
        let reader = Pythonic {
            tools: tools.clone(),
            is_open: false,
            has_call: false,
            word: String::new(),
            call: None,
        };
        if opening == "[" { Unmarked::around(Box::new(reader), tools, judge) } else { Box::new(reader) }
    },
    write,
    grammar,
};

/// A link such as `[run(1)](https://example.com)` starts as a call does, but has no keyword and no string.
fn judge(start: &str, tools: &[Tool]) -> Verdict {
    let verdict = HEAD.judge(start, names(tools));
    let arguments = start.split_once('(').map_or("", |(_, arguments)| arguments);
    match arguments.find(['=', '"', '\'', '\n', ']']).map(|at| &arguments[at..]) {
        _ if verdict != Verdict::Call || start.len() > MAX_LINK_BYTES => verdict,
        None | Some("]") => Verdict::Undecided,
        Some("](") => Verdict::Text,
        Some(_) => Verdict::Call,
    }
}

fn write(calls: &[PastCall]) -> String {
    let call = |PastCall { name, arguments }: &PastCall| {
        let arguments: Vec<_> =
            arguments.iter().map(|(key, value)| format!("{key}={}", dumps(value))).collect();
        format!("{name}({})", arguments.join(", "))
    };
    format!("[{}]", calls.iter().map(call).collect::<Vec<_>>().join(", "))
}

fn grammar(mut grammar: CallGrammar) -> Result<Vec<Start>, String> {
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

struct Pythonic {
    tools: Arc<[Tool]>,
    /// Whether the list's bracket is open.
    is_open: bool,
    has_call: bool,
    /// The marker or the name that is being read.
    word: String,
    call: Option<Call>,
}

#[derive(Default)]
struct Call {
    name: String,
    arguments: usize,
    value: Option<LenientJson>,
    /// The JSON of a dictionary that stands for the arguments themselves, while it is being read.
    unpacked: Option<String>,
    is_damaged: bool,
}

impl Reader for Pythonic {
    fn push(&mut self, character: char, out: &mut Output) -> Option<usize> {
        let Some(call) = &mut self.call else { return self.between_calls(character, out) };
        if let Some(value) = &mut call.value {
            let mut written = String::new();
            let end = value.push(character, &mut written);
            call.write(written, out);
            if end.is_some() {
                call.end_value(out);
            }
            if end != Some(End::Before) {
                out.settle(0);
                return None;
            }
            call.is_damaged |= !character.is_whitespace() && !",)]}<#".contains(character);
        }
        // These two may belong to what follows the call.
        out.settle(usize::from("]<".contains(character)));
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
                (call.value, call.unpacked) = (Some(LenientJson::python()), Some(String::new()));
                return self.push(character, out);
            }
            _ => {
                self.begin_value(None, out);
                return self.replay(&format!("{word}{character}"), out);
            }
        }
        None
    }

    fn finish(&mut self, out: &mut Output) {
        if self.call.is_some() && !self.word.trim().is_empty() {
            self.push(',', out);
        }
        self.end_call(out);
        if self.has_call && self.word.is_empty() {
            out.settle(0);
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
                out.settle(0);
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
            && (is_plain(name) || find(&self.tools, name).is_some())
        {
            out.begin_call(name.into());
            out.settle(0);
            (self.call, self.has_call) = (Some(Call { name: name.into(), ..Call::default() }), true);
            self.word.clear();
            return None;
        }
        self.word.push(character);
        let word = self.word.as_str();
        if ENDS.contains(&word) && self.has_call {
            out.settle(0);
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

    /// The tool, and the parameter that an argument without a name would be for.
    fn next_parameter(&self) -> Option<(&Tool, &String)> {
        let call = self.call.as_ref()?;
        let tool = find(&self.tools, &call.name)?;
        Some((tool, tool.parameter_names().nth(call.arguments)?))
    }

    fn takes_object(&self) -> bool {
        self.next_parameter()
            .is_some_and(|(tool, name)| types(&tool.parameters, tool.parameter(name)).contains("object"))
    }

    fn begin_value(&mut self, name: Option<&str>, out: &mut Output) {
        let name = name.or(self.next_parameter().map(|(_, name)| name.as_str())).map(String::from);
        let call = self.call.as_mut().expect("a call is open");
        call.is_damaged |= name.is_none();
        out.key(&name.unwrap_or_else(|| call.arguments.to_string()));
        (call.value, call.arguments) = (Some(LenientJson::python()), call.arguments + 1);
        self.word.clear();
    }

    fn end_call(&mut self, out: &mut Output) {
        let Some(mut call) = self.call.take() else { return };
        call.end_value(out);
        out.arguments('}');
        out.end_call(!call.is_damaged);
        self.word.clear();
    }
}

impl Call {
    fn write(&mut self, json: String, out: &mut Output) {
        match &mut self.unpacked {
            Some(unpacked) => *unpacked += &json,
            None => out.arguments(json),
        }
    }

    fn end_value(&mut self, out: &mut Output) {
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
