//! The rules of strings, as JSON or as raw text between tags.

use serde_json::Value;

use super::{Part, Rules, STRING};
use crate::structured_output::embedded::Embedded;
use crate::structured_output::lark::{ANY, literal};
use crate::structured_output::pattern::{self, Spelling};
use crate::structured_output::schema::parts::{demands_only, types, values};

impl Rules<'_> {
    /// Returns the rule for a part's strings as raw text followed by `closing`, if it has any. The text holds none
    /// of `endings`, at which a reader would stop, and does not match the terminal `unlike`.
    pub fn raw_text(
        &mut self,
        part: &Part,
        closing: &str,
        endings: &[&str],
        unlike: Option<&str>,
    ) -> Result<Option<String>, String> {
        let schema = part.schema;
        if *schema == false || !types(&self.schema.root, schema).contains("string") {
            return Ok(None);
        }
        let endings = endings.iter().map(|ending| literal(ending)).collect::<Vec<_>>().join(" | ");
        let forbidden = format!("{ANY} ({endings}) {ANY}");
        if let Some(grammar) = self.schema.text_grammar.as_deref().map(Embedded::new) {
            // Unless the whole is one lexeme, its last line would swallow a closing tag on the same line.
            let can_end = grammar.is_regular() || closing.starts_with('\n');
            return can_end
                .then(|| self.lark.nested(grammar.raw(&forbidden, &literal(closing))?))
                .transpose();
        }
        let text = match values(schema) {
            Some(values) => {
                values.iter().filter_map(Value::as_str).map(literal).collect::<Vec<_>>().join(" | ")
            }
            None if demands_only(schema, &STRING) => string_terminal(part, Spelling::Raw)?,
            None => return Ok(None),
        };
        let unlike = unlike.map(|unlike| format!(" & ~{unlike}")).unwrap_or_default();
        Ok(Some(self.lark.lazy(&format!("(({text}) & ~({forbidden}){unlike}) {}", literal(closing)))))
    }

    pub(super) fn string(&mut self, part: &Part) -> Result<Option<String>, String> {
        if let Some(grammar) = &self.schema.text_grammar {
            return self.lark.nested(Embedded::new(grammar).quoted()?).map(Some);
        }
        if part.schema["pattern"].as_str().is_none_or(pattern::is_plain) {
            return Ok(None);
        }
        Ok(Some(self.lark.terminal(&format!(r#""\"" ({}) "\"""#, string_terminal(part, Spelling::Quoted)?))))
    }
}

/// Returns the terminal for the characters of a string that has a pattern, a format or bounds on its length.
pub fn string_terminal(part: &Part, spelling: Spelling) -> Result<String, String> {
    let bound = |keyword| part.schema[keyword].as_u64().map(|bound| bound.to_string());
    let length = format!(
        "(?s:.{{{},{}}})",
        bound("minLength").unwrap_or("0".into()),
        bound("maxLength").unwrap_or_default()
    );
    let format = part.schema["format"].as_str().and_then(pattern::of_format);
    let patterns = format.as_deref().into_iter().chain(part.schema["pattern"].as_str());
    let terminals = patterns.map(|pattern| spelling.terminal(pattern)).chain([spelling.plain(&length)]);
    Ok(terminals.collect::<Result<Vec<_>, _>>().map_err(|problem| part.error(&problem))?.join(" & "))
}
