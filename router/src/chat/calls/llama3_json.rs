//! Llama 3's JSON syntax. The marker is optional, and a semicolon separates several calls:
//!
//! ```text
//! <|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}
//! ```
//!
//! Without the marker, an object is a call only if it starts with the name of a tool that may be called.

use serde_json::json;

use super::held::{CallGrammar, HeldTool};
use super::json_reader::JsonReader;
use super::{CallSyntax, PastCall};
use crate::chat::python::dumps;
use crate::structure::lark::literal;

const MARKER: &str = "<|python_tag|>";

pub static LLAMA3_JSON: CallSyntax = CallSyntax {
    names: &["llama3_json", "llama4_json", "llama3"],
    openings: &[MARKER, "{"],
    tokens: &[MARKER],
    read: |opening, tools| Box::new(JsonReader::new(tools, &[MARKER], &[]).unmarked_if(opening != MARKER)),
    write,
    grammar,
};

fn write(calls: &[PastCall]) -> String {
    let call =
        |PastCall { name, arguments }: &PastCall| dumps(&json!({"name": name, "parameters": arguments}));
    calls.iter().map(call).collect::<Vec<_>>().join("; ")
}

fn grammar(mut grammar: CallGrammar) -> Result<String, String> {
    let head = |tool: &HeldTool| {
        let (name, gap) = (literal(&format!("\"{}\"", tool.name)), r"[ \n]{0,6}");
        format!(r#"/\{{{gap}("type": ?"function",{gap})?"name": ?/ {name}"#)
    };
    let (key, end) = (grammar.lark.terminal(r#"/,[ \n]{0,6}"(parameters|arguments)": ?/"#), r"/\n?\}/");
    let (mut firsts, mut calls) = (Vec::new(), Vec::new());
    for tool in grammar.tools {
        let arguments = tool.rules(grammar.lark).json()?;
        firsts.push(format!("{} {key} {arguments} {end}", grammar.opening(&head(tool))));
        calls.push(format!("{} {key} {arguments} {end}", grammar.lark.terminal(&head(tool))));
    }
    let call = grammar.lark.rule(&calls.join(" | "));
    firsts.push(format!("{} {call}", grammar.opening(&literal(MARKER))));
    Ok(format!("({}) {}", firsts.join(" | "), grammar.more(&format!(r"/; ?|\n/ {call}"))))
}
