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

use super::held::{CallGrammar, SPACE};
use super::tag_reader::{Tag, TagReader, Tags};
use super::{CallSyntax, PastCall};
use crate::chat::conversation::enclose;
use crate::chat::python::dumps;
use crate::structure::lark::literal;
use crate::structure::{Notation, Part, Rules};

const CLOSING: &str = "\n</parameter>";

pub static QWEN3_XML: CallSyntax = CallSyntax {
    names: &["qwen3_xml", "qwen3_coder"],
    openings: &["<tool_call>", "<function="],
    tokens: &["<tool_call>", "</tool_call>"],
    read: |_, tools| Box::new(TagReader::new(&TAGS, tools)),
    write,
    grammar,
};

static TAGS: Tags = Tags {
    starts: &["<tool_call>", "</tool_call>", "<function", "</function>", "<parameter", "</parameter>"],
    value_endings: &[CLOSING, "</parameter>", "\n<parameter=", "\n</function>", "\n</tool_call>"],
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

fn write(calls: &[PastCall]) -> String {
    let call = |PastCall { name, arguments }: &PastCall| {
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

fn grammar(mut grammar: CallGrammar) -> Result<String, String> {
    const PARAMETERS: Notation = Notation { separator: "", not_in_names: "<>\"'", property: parameter };
    let end = grammar.lark.terminal(&format!(r#"{SPACE} "</function>" {SPACE} "</tool_call>""#));
    let call = grammar.any_call(|lark, tool| {
        let parameters = tool.rules(lark).with_python_literals().properties(&PARAMETERS)?;
        Ok(format!("{} {parameters} {end}", literal(&format!("{}>", tool.name))))
    })?;
    let function = grammar.lark.terminal(&format!(r#"{SPACE} "<function=""#));
    let again = grammar.lark.terminal(&format!(r#"{SPACE} "<tool_call>""#));
    let (usual, bare) = (grammar.opening(r#""<tool_call>""#), grammar.opening(r#""<function=""#));
    Ok(format!(
        "({usual} {function} | {bare}) {call} {}",
        grammar.more(&format!("{again} {function} {call}"))
    ))
}

/// A string is always raw text, since the reader would keep the quotes of a JSON one.
fn parameter<'a>(rules: &mut Rules<'a>, name: &str, value: &Part<'a>) -> Result<String, String> {
    let mut forms = Vec::new();
    for branch in rules.branches(value) {
        let raw = rules.raw_text(&branch, CLOSING, &TAGS.value_endings[1..])?;
        if !rules.is_always_string(&branch) {
            forms.push(format!("{} {}", rules.value(&branch), literal(CLOSING)));
        } else if raw.is_none() {
            return Err(branch.error("this model's call syntax cannot hold a string to its schema"));
        }
        forms.extend(raw);
    }
    let head = rules.lark.terminal(&format!(r#"{SPACE} "<parameter=" {name} ">\n""#));
    Ok(format!("{head} ({})", forms.join(" | ")))
}
