//! Llama 3's JSON syntax. The marker is optional, and a semicolon separates several calls:
//!
//! ```text
//! <|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}
//! ```
//!
//! Without the marker, an object is a call only if it starts with the name of a tool and its arguments.

use serde_json::json;

use super::held::{CallGrammar, Start};
use super::json_reader::JsonReader;
use super::unmarked::{Head, Steps, Unmarked, Verdict, names};
use super::{CallSyntax, PastCall};
use crate::chat::python::dumps;
use crate::chat::tools::Tool;
use crate::structure::lark::literal;

const MARKER: &str = "<|python_tag|>";
const WRAPPING: Steps = &[
    &["", "``` ", "```json "],
    &["", "[ "],
    &["", r#"{ "function" : "#, r#"{ "type" : "function" , "function" : "#],
];
const HEAD: Head = Head {
    wrapping: WRAPPING,
    before: &[&["{ "], &["", r#""type" : "function" , "#], &[r#""name" : ""#, r#""function" : ""#]],
    after: &[&[r#"" , "parameters" :"#, r#"" , "arguments" :"#]],
};
/// The name comes last, so the reader can tell only at the object's end whether it is a call.
const ARGUMENTS_FIRST: Head =
    Head { wrapping: WRAPPING, before: &[&[r#"{ "parameters" : {"#, r#"{ "arguments" : {"#]], after: &[] };

pub static LLAMA3_JSON: CallSyntax = CallSyntax {
    names: &["llama3_json", "llama4_json", "llama3"],
    openings: &[MARKER, "{", "[", "```"],
    tokens: &[MARKER],
    read: |opening, tools| {
        let reader = JsonReader::new(tools.clone(), &[MARKER], &[]);
        if opening == MARKER {
            Box::new(reader)
        } else {
            Unmarked::around(Box::new(reader.unmarked()), tools, judge)
        }
    },
    write,
    grammar,
};

fn judge(start: &str, tools: &[Tool]) -> Verdict {
    match HEAD.judge(start, names(tools)) {
        // No grammar can hold arguments to the schema of a tool that is named after them.
        Verdict::Text if !tools.iter().any(|tool| tool.strict) => {
            ARGUMENTS_FIRST.judge(start, [""].into_iter())
        }
        verdict => verdict,
    }
}

fn write(calls: &[PastCall]) -> String {
    let call =
        |PastCall { name, arguments }: &PastCall| dumps(&json!({"name": name, "parameters": arguments}));
    calls.iter().map(call).collect::<Vec<_>>().join("; ")
}

fn grammar(mut grammar: CallGrammar) -> Result<Vec<Start>, String> {
    let mut calls = Vec::new();
    for tool in grammar.tools {
        let arguments = format!(r#"" "? {} /\n?\}}/"#, tool.rules(grammar.lark).json()?);
        calls.push((grammar.lark.terminal(&HEAD.terminal(&tool.name)), arguments));
    }
    let each: Vec<_> = calls.iter().map(|(head, arguments)| format!("{head} {arguments}")).collect();
    let call = grammar.lark.rule(&each.join(" | "));
    let more = grammar.more(&format!(r"/[;,] ?|\n/ {call}"));
    calls.push((literal(MARKER), call));
    Ok(calls.iter().map(|(trigger, rest)| grammar.start(trigger, &format!("{rest} {more}"))).collect())
}
