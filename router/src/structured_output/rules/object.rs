//! The rules of an object's properties, as JSON or in a tool-call syntax's own notation.

use std::collections::HashSet;

use serde_json::Value;

use super::members::Members;
use super::string::string_terminal;
use super::{ANYTHING, COMMA, Notation, OBJECT, Part, Rules, STRING};
use crate::structured_output::lark::{JSON_WHITESPACE, literal};
use crate::structured_output::pattern::Spelling;
use crate::structured_output::schema::parts::{demands_only, required, resolve, values};

impl<'a> Rules<'a> {
    /// Returns the rule for the properties of the whole schema, which is an object's.
    pub fn properties(mut self, notation: &Notation) -> Result<String, String> {
        let root = Part { schema: resolve(&self.schema.root, &self.schema.root), path: String::new() };
        if !demands_only(root.schema, &OBJECT) {
            return Err(
                "this model's call syntax needs a plain list of properties at the top of a schema".into()
            );
        }
        let rule = self.members(&root, notation)?;
        self.finish(rule)
    }

    pub(super) fn object(&mut self, part: &Part<'a>) -> Result<Option<String>, String> {
        const JSON: Notation = Notation {
            separator: COMMA,
            not_in_names: "\"\\",
            property: |rules, name, value| {
                let key = rules.lark.terminal(&format!(r#""\"" ({name}) "\":" /{JSON_WHITESPACE}/?"#));
                Ok(format!("{key} {}", rules.value(value)))
            },
        };
        if !listed(&self.schema.root, part.schema).iter().all(|(name, _)| fits(name, &JSON)) {
            return Ok(None);
        }
        let members = self.members(part, &JSON)?;
        Ok(Some(self.enclose("{", &members, "}")))
    }

    /// Returns the rule of an object's properties. An object that lists its properties has no others, unless its schema
    /// says so.
    fn members(&mut self, part: &Part<'a>, notation: &Notation) -> Result<String, String> {
        let root = &self.schema.root;
        let schema = part.schema;
        let listed = listed(root, schema);
        let mut members = Members { separator: notation.separator.into(), ..Members::default() };
        for &(name, property) in listed.iter().filter(|(_, property)| **property != false) {
            if !fits(name, notation) {
                return Err(part
                    .below(property, name)
                    .error("this model's call syntax cannot spell its name"));
            }
            let rule = (notation.property)(self, &literal(name), &part.below(property, name))?;
            members.listed.push((self.lark.rule(&rule), required(schema).any(|each| each == name)));
            self.lark.check_size()?;
        }
        let names = schema.get("propertyNames").map(|names| resolve(root, names));
        let others = schema.get("additionalProperties").or(listed.is_empty().then_some(ANYTHING));
        let is_closed = names.is_some_and(|names| values(names).is_some() || *names == false);
        if let Some(others) = others.filter(|others| **others != false && !is_closed) {
            let mut name = format!(r"/[^\x00-\x1f{}]+/", regex::escape(notation.not_in_names));
            if let Some(names) = names {
                if !demands_only(names, &STRING) {
                    return Err(part.error("no grammar matches its `propertyNames`"));
                }
                name += &format!(" & ({})", string_terminal(&part.beside(names), Spelling::Raw)?);
            }
            name.extend(listed.iter().map(|(taken, _)| format!(" & ~{}", literal(taken))));
            let rule = (notation.property)(self, &format!("({name})"), &part.below(others, "*"))?;
            members.others = Some(self.lark.rule(&rule));
        }
        members.least = schema["minProperties"].as_u64().unwrap_or(0);
        members.most = schema["maxProperties"].as_u64();
        if members.least > 0 || members.most.is_some() {
            return members
                .counted(self.lark)
                .ok_or_else(|| part.error("no grammar matches its number of properties"));
        }
        let keeps_order = self.schema.exact && names.is_none();
        Ok(if keeps_order { members.in_order(self.lark) } else { members.in_any_order(self.lark) })
    }
}

/// Returns the names that an object's schema mentions, each with the schema of its value.
fn listed<'a>(root: &'a Value, object: &'a Value) -> Vec<(&'a str, &'a Value)> {
    let described = object["properties"].as_object().into_iter().flatten();
    let mut listed: Vec<_> = described.map(|(name, schema)| (name.as_str(), schema)).collect();
    let keys =
        values(resolve(root, &object["propertyNames"])).into_iter().flatten().filter_map(Value::as_str);
    let mut seen: HashSet<_> = listed.iter().map(|&(name, _)| name).collect();
    let others = object.get("additionalProperties").unwrap_or(ANYTHING);
    listed.extend(keys.chain(required(object)).filter(|name| seen.insert(name)).map(|name| (name, others)));
    listed
}

fn fits(name: &str, notation: &Notation) -> bool {
    !name.contains(|character: char| character.is_control() || notation.not_in_names.contains(character))
}
