//! Writes the Lark rules of a JSON schema.
//!
//! llguidance compiles most schemas whole. Objects and arrays are written here when they need what it lacks:
//! properties in any order, sets, constrained keys, look-aheads, or a notation other than JSON.

mod array;
mod members;
mod object;
mod python;
mod string;

use std::collections::{BTreeSet, HashMap};

use serde_json::Value;

use super::lark::{JSON_WHITESPACE, Lark, literal};
use super::schema::parts::{at, declared_types, demands_only, path_to, resolve, standalone, types};
use super::schema::{Schema, check_plain};

const COMMA: &str = r"/,( |\n[ \t]{0,12})?/";
const ANYTHING: &Value = &Value::Bool(true);
const OBJECT: [&str; 5] = ["type", "properties", "required", "additionalProperties", "propertyNames"];
const COUNTED_KEYS: [&str; 6] =
    ["type", "properties", "additionalProperties", "propertyNames", "minProperties", "maxProperties"];
const ARRAY: [&str; 6] = ["type", "items", "prefixItems", "minItems", "maxItems", "uniqueItems"];
const STRING: [&str; 5] = ["type", "pattern", "format", "minLength", "maxLength"];

/// A part of the schema, with the path to its value for errors.
#[derive(Clone)]
pub struct Part<'a> {
    schema: &'a Value,
    path: String,
}

impl<'a> Part<'a> {
    pub fn error(&self, problem: &str) -> String {
        at(&self.path, problem)
    }

    pub fn demands_nothing(&self) -> bool {
        demands_only(self.schema, &[])
    }

    fn below(&self, schema: &'a Value, name: &str) -> Self {
        Self { schema, path: path_to(&self.path, name) }
    }

    fn beside(&self, schema: &'a Value) -> Self {
        Self { schema, path: self.path.clone() }
    }
}

/// How the properties of an object are written.
pub struct Notation {
    /// The terminal between two properties, if there is one.
    pub separator: &'static str,
    /// The characters that a name cannot hold, besides control characters.
    pub not_in_names: &'static str,
    /// Writes the rule of one property, given the terminal of the property's name.
    pub property: for<'a> fn(&mut Rules<'a>, &str, &Part<'a>) -> Result<String, String>,
}

pub struct Rules<'a> {
    pub lark: &'a mut Lark,
    schema: &'a Schema,
    /// Whether Python's spellings, such as `True` and `'text'`, are allowed beside JSON's.
    python: bool,
    /// The rule of each part, by the part's address. References may lead back to a part, so a rule is named first and
    /// written later.
    named: HashMap<*const Value, String>,
    unwritten: Vec<(String, Part<'a>)>,
}

impl<'a> Rules<'a> {
    pub fn new(lark: &'a mut Lark, schema: &'a Schema) -> Self {
        Self { lark, schema, python: false, named: HashMap::new(), unwritten: Vec::new() }
    }

    pub fn with_python_literals(self) -> Self {
        Self { python: true, ..self }
    }

    /// Returns the rule for the whole schema, as JSON.
    pub fn json(mut self) -> Result<String, String> {
        let root = &self.schema.root;
        if self.schema.is_plain {
            return self.plain(root.clone(), "");
        }
        let rule = self.value(&Part { schema: root, path: String::new() });
        self.finish(rule)
    }

    /// Returns the rule for a part's values, as JSON.
    pub fn value(&mut self, part: &Part<'a>) -> String {
        let schema = resolve(&self.schema.root, part.schema);
        let name = self.named.entry(schema).or_insert_with(|| {
            let name = self.lark.declare();
            self.unwritten.push((name.clone(), part.beside(schema)));
            name
        });
        name.clone()
    }

    /// Returns the rule for those of a part's values that are no strings, as JSON, if it has any.
    pub fn other_than_strings(&mut self, part: &Part<'a>) -> Result<Option<String>, String> {
        let mut kinds = self.types(part);
        if !kinds.remove("string") {
            return Ok(Some(self.value(part)));
        } else if kinds.is_empty() {
            return Ok(None);
        }
        let mut others = standalone(&self.schema.root, part.schema);
        let declared = declared_types(part.schema).into_iter().filter(|&kind| kind != "string");
        let declared: Vec<_> = declared.collect();
        if let Some(keywords) = others.as_object_mut() {
            keywords.shift_remove("pattern");
            let kinds = if declared.is_empty() { Vec::from_iter(kinds.iter().copied()) } else { declared };
            keywords.insert("type".into(), kinds.into());
        }
        let python = self.python_forms(part.schema, &kinds);
        let forms: Vec<_> = [self.plain(others, &part.path)?].into_iter().chain(python).collect();
        Ok(Some(self.lark.rule(&forms.join(" | "))))
    }

    pub fn types(&self, part: &Part<'a>) -> BTreeSet<&'a str> {
        types(&self.schema.root, part.schema)
    }

    pub fn is_always_string(&self, part: &Part<'a>) -> bool {
        self.types(part).into_iter().eq(["string"])
    }

    /// Returns the branches of a union that admit anything, or else the part itself.
    pub fn branches(&self, part: &Part<'a>) -> Vec<Part<'a>> {
        let schema = resolve(&self.schema.root, part.schema);
        let branches = self.union(schema).unwrap_or_else(|| vec![schema]);
        branches.into_iter().map(|branch| part.beside(branch)).collect()
    }

    fn union(&self, schema: &'a Value) -> Option<Vec<&'a Value>> {
        let branches = schema["anyOf"].as_array().filter(|_| demands_only(schema, &["anyOf"]))?;
        let branches = branches.iter().map(|branch| resolve(&self.schema.root, branch));
        Some(branches.filter(|branch| **branch != false).collect::<Vec<_>>()).filter(|all| !all.is_empty())
    }

    fn finish(mut self, rule: String) -> Result<String, String> {
        while let Some((name, part)) = self.unwritten.pop() {
            let mut forms = self.forms(&part)?;
            forms.extend(self.python_forms(part.schema, &self.types(&part)));
            self.lark.define(&name, &forms.join(" | "));
            self.lark.check_size()?;
        }
        Ok(rule)
    }

    fn forms(&mut self, part: &Part<'a>) -> Result<Vec<String>, String> {
        let schema = part.schema;
        if self.union(schema).is_some() {
            return Ok(self.branches(part).iter().map(|branch| self.value(branch)).collect());
        }
        let mut kinds = declared_types(schema);
        let is_nullable = kinds.contains(&"null");
        kinds.retain(|&kind| kind != "null");
        let own = match kinds[..] {
            ["object"] if demands_only(schema, &OBJECT) => self.object(part)?,
            ["object"] if schema.get("propertyNames").is_some() && demands_only(schema, &COUNTED_KEYS) => {
                self.object(part)?
            }
            [] if !is_nullable && schema["properties"].is_object() && demands_only(schema, &OBJECT) => {
                self.object(part)?
            }
            ["array"] if demands_only(schema, &ARRAY) => self.array(part),
            ["string"] if demands_only(schema, &STRING) => self.string(part)?,
            _ => None,
        };
        if let Some(own) = own {
            return Ok([own].into_iter().chain(is_nullable.then(|| literal("null"))).collect());
        }
        Ok(vec![self.plain(standalone(&self.schema.root, schema), &part.path)?])
    }

    /// Leaves a schema to llguidance's own compiler.
    fn plain(&mut self, schema: Value, path: &str) -> Result<String, String> {
        check_plain(&schema, path)?;
        self.lark.json(schema, self.schema.exact)
    }

    fn enclose(&mut self, opening: &str, body: &str, closing: &str) -> String {
        let opening = self.lark.terminal(&format!("{} /{JSON_WHITESPACE}/?", literal(opening)));
        format!(
            "{opening} {body} {}",
            self.lark.terminal(&format!("/{JSON_WHITESPACE}/? {}", literal(closing)))
        )
    }
}
