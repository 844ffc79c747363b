//! The rules of Python's literals, such as `True` and `'text'`, which some tool-call syntaxes allow beside JSON's.

use std::collections::BTreeSet;

use serde_json::Value;

use super::Rules;
use crate::structured_output::lark::literal;
use crate::structured_output::schema::parts::{demands_only, type_of, values};

impl Rules<'_> {
    /// Returns Python's own spellings of the schema's values that are of these `kinds`.
    pub(super) fn python_forms(&self, schema: &Value, kinds: &BTreeSet<&str>) -> Option<String> {
        let forms: Vec<_> = match values(schema) {
            _ if !self.python => return None,
            Some(values) => values
                .iter()
                .filter(|value| kinds.contains(type_of(value)))
                .filter_map(python_literal)
                .collect(),
            None if schema.get("anyOf").is_some() || self.schema.text_grammar.is_some() => return None,
            None => {
                let constants = [("boolean", r#""True" | "False""#), ("null", r#""None""#)].into_iter();
                let text = demands_only(schema, &["type"]).then_some(("string", r"/'([^'\\\n]|\\[^\n])*'/"));
                constants
                    .chain(text)
                    .filter(|(kind, _)| kinds.contains(kind))
                    .map(|(_, form)| form.into())
                    .collect()
            }
        };
        (!forms.is_empty()).then(|| forms.join(" | "))
    }
}

fn python_literal(value: &Value) -> Option<String> {
    Some(literal(&match value {
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::String(text) if !text.contains(['\'', '\\']) => format!("'{text}'"),
        _ => return None,
    }))
}
