//! The rules of arrays: lists, tuples and sets.

use serde_json::Value;

use super::members::{MAX_UNORDERED, Members};
use super::{ANYTHING, COMMA, Part, Rules};
use crate::structured_output::lark::literal;
use crate::structured_output::schema::parts::{demands_only, resolve, values};

impl<'a> Rules<'a> {
    pub(super) fn array(&mut self, part: &Part<'a>) -> Option<String> {
        let schema = part.schema;
        let least = schema["minItems"].as_u64().unwrap_or(0);
        let most = schema["maxItems"].as_u64();
        let item = |schema| Part { schema, path: format!("{}[]", part.path) };
        let tuple = schema["prefixItems"].as_array().or(schema["items"].as_array());
        let items = schema.get("items").unwrap_or(ANYTHING);
        let body = match (tuple, schema.get("uniqueItems")) {
            _ if most.is_some_and(|most| most < least.max(1)) || tuple.is_none() && *items == false => {
                return None;
            }
            (None, Some(_)) => self.set(resolve(&self.schema.root, items), least, most)?,
            (None, None) => {
                let each = self.value(&item(items));
                let further = most.map_or(String::new(), |most| (most - 1).to_string());
                let optional = if least == 0 { "?" } else { "" };
                match most {
                    Some(1) => format!("{each}{optional}"),
                    _ => format!(
                        "({each} ({COMMA} {each}){{{},{further}}}){optional}",
                        least.saturating_sub(1)
                    ),
                }
            }
            (Some(tuple), None)
                if !items.is_object()
                    && (least..=most.unwrap_or(u64::MAX)).contains(&(tuple.len() as u64)) =>
            {
                tuple
                    .iter()
                    .map(|each| self.value(&item(each)))
                    .collect::<Vec<_>>()
                    .join(&format!(" {COMMA} "))
            }
            _ => return None,
        };
        Some(self.enclose("[", &body, "]"))
    }

    /// Returns the rule of an array with unique items. A grammar can keep items apart only if they come from a list.
    fn set(&mut self, items: &Value, least: u64, most: Option<u64>) -> Option<String> {
        let mut choices: Vec<_> = values(items)?.iter().map(Value::to_string).collect();
        choices.sort();
        choices.dedup();
        let is_bounded = least > 0 || most.is_some();
        if !demands_only(items, &["type", "enum", "const"])
            || least > choices.len() as u64
            || is_bounded && choices.len() >= MAX_UNORDERED
        {
            return None;
        }
        let listed = choices.iter().map(|choice| (literal(choice), false)).collect();
        Some(Members { listed, others: None, separator: COMMA.into(), least, most }.in_any_order(self.lark))
    }
}
