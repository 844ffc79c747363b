//! Llama 3's JSON syntax. The marker is optional, and a semicolon separates several calls:
//!
//! ```text
//! <|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}
//! ```
//!
//! Without the marker, an object is a call only if it starts with the name of a tool and its arguments.

use serde_json::json;

use super::call_grammar::{CallGrammar, CallStart};
use super::readers::json::JsonReader;
use super::readers::unmarked::{CallHead, CallVerdict, PhraseSteps, UnmarkedReader, names};
use super::syntax::{CallSyntax, HistoryCall};
use crate::chat::python::dumps;
use crate::chat::tools::Tool;
use crate::structured_output::lark::literal;

const MARKER: &str = "<|python_tag|>";
const WRAPPING: PhraseSteps = &[
    &["", "``` ", "```json "],
    &["", "[ "],
    &["", r#"{ "function" : "#, r#"{ "type" : "function" , "function" : "#],
];
const HEAD: CallHead = CallHead {
    wrapping: WRAPPING,
    before: &[&["{ "], &["", r#""type" : "function" , "#], &[r#""name" : ""#, r#""function" : ""#]],
    after: &[&[r#"" , "parameters" :"#, r#"" , "arguments" :"#]],
};
/// The head of a call whose name comes last, so that the reader can tell only at the object's end whether it is a call.
const ARGUMENTS_FIRST: CallHead = CallHead {
    wrapping: WRAPPING,
    before: &[&[r#"{ "parameters" : {"#, r#"{ "arguments" : {"#]],
    after: &[],
};

pub static LLAMA3_JSON: CallSyntax = CallSyntax {
    names: &["llama3_json", "llama4_json", "llama3"],
    openings: &[MARKER, "{", "[", "```"],
    tokens: &[MARKER],
    read: |opening, tools| {
        let reader = JsonReader::new(tools.clone(), &[MARKER], &[]);
        if opening == MARKER {
            Box::new(reader)
        } else {
            UnmarkedReader::around(Box::new(reader.unmarked()), tools, judge)
        }
    },
    write,
    grammar,
};

fn judge(start: &str, tools: &[Tool]) -> CallVerdict {
    match HEAD.judge(start, names(tools)) {
        // No grammar can hold arguments to the schema of a tool that is named after them.
        CallVerdict::Text if !tools.iter().any(|tool| tool.strict) => {
            ARGUMENTS_FIRST.judge(start, [""].into_iter())
        }
        verdict => verdict,
    }
}

fn write(calls: &[HistoryCall]) -> String {
    let call = |HistoryCall { name, arguments }: &HistoryCall| {
        dumps(&json!({"name": name, "parameters": arguments}))
    };
    calls.iter().map(call).collect::<Vec<_>>().join("; ")
}

fn grammar(mut grammar: CallGrammar) -> Result<Vec<CallStart>, String> {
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
