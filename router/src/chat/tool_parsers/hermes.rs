//! Hermes's syntax, which Qwen2.5 and Qwen3 write too:
//!
//! ```text
//! <tool_call>
//! {"name": "weather", "arguments": {"city": "Oslo"}}
//! </tool_call>
//! ```

use serde_json::json;

use super::call_grammar::{CallGrammar, CallStart, SPACE};
use super::readers::json::JsonReader;
use super::syntax::{CallSyntax, HistoryCall};
use crate::chat::python::dumps;
use crate::structured_output::lark::literal;

pub static HERMES: CallSyntax = CallSyntax {
    names: &["hermes", "qwen", "qwen25"],
    openings: &["<tool_call>"],
    tokens: &["<tool_call>", "</tool_call>"],
    read: |_, tools| Box::new(JsonReader::new(tools, &["<tool_call>"], &["</tool_call>"])),
    write,
    grammar,
};

fn write(calls: &[HistoryCall]) -> String {
    let call = |HistoryCall { name, arguments }: &HistoryCall| {
        format!("<tool_call>\n{}\n</tool_call>", dumps(&json!({"name": name, "arguments": arguments})))
    };
    calls.iter().map(call).collect::<Vec<_>>().join("\n")
}

fn grammar(mut grammar: CallGrammar) -> Result<Vec<CallStart>, String> {
    let end = grammar.lark.terminal(&format!(r#""}}" {SPACE} "</tool_call>""#));
    let call = grammar.any_call(|lark, tool| {
        let name = literal(&format!("\"{}\"", tool.name));
        let head = lark.terminal(&format!(r#"{SPACE} /\{{"name": ?/ {name} /, ?"arguments": ?/"#));
        Ok(format!("{head} {} {end}", tool.rules(lark).json()?))
    })?;
    let again = grammar.lark.terminal(&format!(r#"{SPACE} "<tool_call>""#));
    let calls = format!("{call} {}", grammar.more(&format!("{again} {call}")));
    Ok(vec![grammar.start(r#""<tool_call>""#, &calls)])
}
