//! The syntax of Qwen3-Coder and Qwen3.5. A value's type is not written, so the tool's schema gives it:
//!
//! ```text
//! <tool_call>
//! <function=weather>
//! <parameter=city>
//! Oslo
//! </parameter>
//! </function>
//! </tool_call>
//! ```

use super::call_grammar::{CallGrammar, CallStart, SPACE};
use super::readers::tags::{Tag, TagReader, Tags};
use super::readers::unmarked::{CallHead, UnmarkedReader, names};
use super::syntax::{CallSyntax, HistoryCall};
use crate::chat::conversation::enclose;
use crate::chat::python::dumps;
use crate::structured_output::lark::literal;
use crate::structured_output::{Notation, Part, Rules};

const CLOSING: &str = "\n</parameter>";
const MARKER: &str = "<tool_call>";
/// Each head is a lexeme that slows the whole text. With more tools, any `<function=` must become a call.
const MAX_HEADS: usize = 64;
const HEAD: CallHead = CallHead { wrapping: &[], before: &[&["<function="]], after: &[&[">"]] };
/// A reader takes raw text that matches one of these for a value of that type, if the schema allows the type.
/// The lexer never backs up, so a string must be ruled out by the end of such a value's line.
const LOOKALIKES: [(&str, &str); 5] = [
    ("null", r"(null|None)(\s*|\n(?s:.*))"),
    ("boolean", r"([tT]rue|[fF]alse)(\s*|\n(?s:.*))"),
    ("number", r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?(\s*|\n(?s:.*))"),
    ("array", r"\[(?s:.*)"),
    ("object", r"\{(?s:.*)"),
];

pub static QWEN3_XML: CallSyntax = CallSyntax {
    names: &["qwen3_xml", "qwen3_coder"],
    openings: &[MARKER, "<function="],
    tokens: &["<tool_call>", "</tool_call>"],
    read: |opening, tools| {
        let reader = Box::new(TagReader::new(&TAGS, tools.clone()));
        match opening {
            MARKER => reader,
            _ => UnmarkedReader::around(reader, tools, |start, tools| HEAD.judge(start, names(tools))),
        }
    },
    write,
    grammar,
};

static TAGS: Tags = Tags {
    starts: &["<tool_call>", "</tool_call>", "<function", "</function>", "<parameter", "</parameter>"],
    value_endings: &[CLOSING, "</parameter>", "\n<parameter=", "\n</function>", "\n</tool_call>"],
    doubtful_ending: Some("</parameter>"),
    pads_values: true,
    gives_back_markup: true,
    read: |tag| {
        let inside = tag.trim_matches(['<', '>']);
        let (kind, name) = inside.split_once('=').unwrap_or((inside, ""));
        let name = name.trim().trim_matches(['"', '\'']).to_owned();
        match kind.split(' ').next() {
            Some("function") if !name.is_empty() => Tag::Call(name),
            Some("parameter") => Tag::Parameter { name, is_string: None },
            Some("/function" | "tool_call") => Tag::EndOfCall,
            Some("/tool_call") => Tag::EndOfBlock,
            _ => Tag::Other,
        }
    },
};

fn write(calls: &[HistoryCall]) -> String {
    let call = |HistoryCall { name, arguments }: &HistoryCall| {
        let parameters = arguments.iter().map(|(key, value)| {
            enclose(
                &format!("<parameter={key}>\n"),
                &value.as_str().map_or_else(|| dumps(value), String::from),
                CLOSING,
            ) + "\n"
        });
        format!("<tool_call>\n<function={name}>\n{}</function>\n</tool_call>", parameters.collect::<String>())
    };
    calls.iter().map(call).collect::<Vec<_>>().join("\n")
}

fn grammar(mut grammar: CallGrammar) -> Result<Vec<CallStart>, String> {
    const PARAMETERS: Notation = Notation { separator: "", not_in_names: "<>\"'", property: parameter };
    let end = grammar.lark.terminal(&format!(r#"{SPACE} "</function>" {SPACE} "</tool_call>""#));
    let mut calls = Vec::new();
    let call = grammar.any_call(|lark, tool| {
        let parameters = tool.rules(lark).with_python_literals().properties(&PARAMETERS)?;
        calls.push((HEAD.terminal(&tool.name), format!("{parameters} {end}")));
        Ok(format!("{} {parameters} {end}", literal(&format!("{}>", tool.name))))
    })?;
    if calls.len() > MAX_HEADS {
        calls = vec![(literal("<function="), call.clone())];
    }
    let call = format!("{} {call}", grammar.lark.terminal(&format!(r#"{SPACE} "<function=""#)));
    let again = grammar.lark.terminal(&format!("{SPACE} {}", literal(MARKER)));
    let more = grammar.more(&format!("{again} {call}"));
    calls.push((literal(MARKER), call));
    Ok(calls.iter().map(|(trigger, rest)| grammar.start(trigger, &format!("{rest} {more}"))).collect())
}

/// Returns the rule of one parameter. A string is always raw text, since the reader would keep the quotes of a JSON
/// string.
fn parameter<'a>(rules: &mut Rules<'a>, name: &str, value: &Part<'a>) -> Result<String, String> {
    let types = rules.types(value);
    let lookalikes = LOOKALIKES.iter().filter(|(kind, _)| types.contains(kind) && !value.demands_nothing());
    let lookalikes: Vec<_> = lookalikes.map(|(_, pattern)| *pattern).collect();
    let unlike = (!lookalikes.is_empty()).then(|| format!(r"/\s*({})/", lookalikes.join("|")));
    let mut forms = Vec::new();
    for branch in rules.branches(value) {
        forms.extend(rules.raw_text(&branch, CLOSING, &TAGS.value_endings[1..], unlike.as_deref())?);
        if !value.demands_nothing() {
            forms.extend(
                rules.other_than_strings(&branch)?.map(|rule| format!("{rule} {}", literal(CLOSING))),
            );
        }
    }
    if forms.is_empty() {
        return Err(value.error("this model's call syntax cannot hold a string to its schema"));
    }
    let head = rules.lark.terminal(&format!(r#"{SPACE} "<parameter=" {name} ">\n""#));
    Ok(format!("{head} ({})", forms.join(" | ")))
}
