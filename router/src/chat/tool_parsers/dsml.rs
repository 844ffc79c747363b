//! DeepSeek V4's syntax:
//!
//! ```text
//! <｜DSML｜tool_calls>
//! <｜DSML｜invoke name="weather">
//! <｜DSML｜parameter name="city" string="true">raw text</｜DSML｜parameter>
//! <｜DSML｜parameter name="days" string="false">JSON</｜DSML｜parameter>
//! </｜DSML｜invoke>
//! </｜DSML｜tool_calls>
//! ```

use serde_json::Value;

use super::call_grammar::{CallGrammar, CallStart, SPACE};
use super::readers::tags::{Tag, TagReader, Tags};
use super::syntax::{CallSyntax, HistoryCall};
use crate::chat::conversation::enclose;
use crate::chat::python::dumps;
use crate::structured_output::lark::literal;
use crate::structured_output::{Notation, Part, Rules};

const OPEN: &str = "<｜DSML｜";
const CLOSE: &str = "</｜DSML｜";
const CLOSING: &str = "</｜DSML｜parameter>";

pub static DSML: CallSyntax = CallSyntax {
    names: &["deepseek_v4", "deepseekv4", "deepseek_v32"],
    openings: &[OPEN, CLOSE],
    tokens: &["｜DSML｜"],
    read: |_, tools| Box::new(TagReader::new(&TAGS, tools)),
    write,
    grammar,
};

static TAGS: Tags = Tags {
    starts: &[OPEN, CLOSE],
    value_endings: &[CLOSING, "\n<｜DSML｜parameter", "\n</｜DSML｜invoke>"],
    doubtful_ending: None,
    pads_values: false,
    gives_back_markup: false,
    read: |tag| {
        let is = |start, kind| tag.strip_prefix(start).is_some_and(|rest| rest.starts_with(kind));
        let attribute = |key| {
            let rest = tag.split_once(key)?.1;
            let quote = rest.chars().next().filter(|first| "\"'".contains(*first));
            let rest = rest.split(" string=").next()?;
            match quote.and_then(|quote| rest[1..].split_once(quote)) {
                Some((value, _)) => Some(value),
                None => rest.split([' ', '>']).next().map(|value| value.trim_matches(['"', '\''])),
            }
        };
        match attribute(" name=").map(String::from) {
            Some(name) if is(OPEN, "invoke") && !name.is_empty() => Tag::Call(name),
            Some(name) if is(OPEN, "parameter") => {
                Tag::Parameter { name, is_string: attribute(" string=").map(|flag| flag == "true") }
            }
            _ if is(CLOSE, "invoke") => Tag::EndOfCall,
            _ if is(CLOSE, "tool_calls") || is(CLOSE, "function_calls") => Tag::EndOfBlock,
            _ => Tag::Other,
        }
    },
};

fn write(calls: &[HistoryCall]) -> String {
    let parameter = |(name, value): (&String, &Value)| {
        let opening = format!("<｜DSML｜parameter name=\"{name}\" string=\"{}\">", value.is_string());
        enclose(&opening, &value.as_str().map_or_else(|| dumps(value), String::from), CLOSING)
    };
    let invocations = calls.iter().map(|HistoryCall { name, arguments }| {
        let parameters = arguments.iter().map(parameter).collect::<Vec<_>>().join("\n");
        format!("<｜DSML｜invoke name=\"{name}\">\n{parameters}\n</｜DSML｜invoke>\n")
    });
    format!("<｜DSML｜tool_calls>\n{}</｜DSML｜tool_calls>", invocations.collect::<String>())
}

fn grammar(mut grammar: CallGrammar) -> Result<Vec<CallStart>, String> {
    const PARAMETERS: Notation = Notation { separator: "", not_in_names: "\"<", property: parameter };
    let mut tag = |tag: &str| grammar.lark.terminal(&format!("{SPACE} {}", literal(tag)));
    let invoke = tag("<｜DSML｜invoke");
    let end = tag("</｜DSML｜invoke>");
    let last = tag("</｜DSML｜tool_calls>");
    let call = grammar.any_call(|lark, tool| {
        Ok(format!(
            "{} {} {end}",
            literal(&format!(" name=\"{}\">", tool.name)),
            tool.rules(lark).properties(&PARAMETERS)?
        ))
    })?;
    let calls = format!("{call} {}", grammar.more(&format!("{invoke} {call}")));
    let rest = format!(r#""tool_calls>" {invoke} {calls} {last} | "invoke" {calls} {last}?"#);
    Ok(vec![grammar.start(&literal(OPEN), &rest)])
}

/// Returns the rule of one parameter. A string that raw text cannot be constrained to is written as JSON.
fn parameter<'a>(rules: &mut Rules<'a>, name: &str, value: &Part<'a>) -> Result<String, String> {
    let mut forms = Vec::new();
    for branch in rules.branches(value) {
        let raw = rules.raw_text(&branch, CLOSING, TAGS.value_endings, None)?;
        if raw.is_none() || !rules.is_always_string(&branch) {
            forms.push(format!(r#""false\">" {} {}"#, rules.value(&branch), literal(CLOSING)));
        }
        forms.extend(raw.map(|raw| format!(r#""true\">" {raw}"#)));
    }
    let head = rules.lark.terminal(&format!(r#"{SPACE} "<｜DSML｜parameter name=\"" {name} "\" string=\"""#));
    Ok(format!("{head} ({})", forms.join(" | ")))
}
