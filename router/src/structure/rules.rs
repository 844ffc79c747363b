//! Writes the Lark rules of a JSON schema.
//!
//! llguidance compiles most schemas whole. Objects and arrays are written here when they need what it lacks:
//! properties in any order, sets, constrained keys, look-aheads, or a notation other than JSON.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde_json::Value;

use super::embedded::Embedded;
use super::lark::{ANY, JSON_WHITESPACE, Lark, literal};
use super::members::{MAX_UNORDERED, Members};
use super::pattern::{self, Spelling};
use super::schema::parts::{
    at, declared_types, demands_only, path_to, required, resolve, standalone, type_of, types, values,
};
use super::schema::{Schema, check_plain};

const COMMA: &str = r"/,( |\n[ \t]{0,12})?/";
const ANYTHING: &Value = &Value::Bool(true);
const OBJECT: [&str; 5] = ["type", "properties", "required", "additionalProperties", "propertyNames"];
const COUNTED_KEYS: [&str; 6] =
    ["type", "properties", "additionalProperties", "propertyNames", "minProperties", "maxProperties"];
const ARRAY: [&str; 6] = ["type", "items", "prefixItems", "minItems", "maxItems", "uniqueItems"];
const STRING: [&str; 5] = ["type", "pattern", "format", "minLength", "maxLength"];

/// A part of the schema, with the way to its value for errors.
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
    /// Writes the rule of one property. It is given the terminal of the name.
    pub property: for<'a> fn(&mut Rules<'a>, &str, &Part<'a>) -> Result<String, String>,
}

pub struct Rules<'a> {
    pub lark: &'a mut Lark,
    schema: &'a Schema,
    /// Whether Python's spellings, such as `True` and `'text'`, are allowed beside JSON's.
    python: bool,
    /// The rule of each part, by its address. References may lead back to a part, so it is named first and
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

    /// The rule for the whole schema, as JSON.
    pub fn json(mut self) -> Result<String, String> {
        let root = &self.schema.root;
        if self.schema.is_plain {
            return self.plain(root.clone(), "");
        }
        let rule = self.value(&Part { schema: root, path: String::new() });
        self.finish(rule)
    }

    /// The rule for the properties of the whole schema, which is an object's.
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

    /// The rule for a part's values, as JSON.
    pub fn value(&mut self, part: &Part<'a>) -> String {
        let schema = resolve(&self.schema.root, part.schema);
        let name = self.named.entry(schema).or_insert_with(|| {
            let name = self.lark.declare();
            self.unwritten.push((name.clone(), part.beside(schema)));
            name
        });
        name.clone()
    }

    /// The rule for those of a part's values that are no strings, as JSON, if it has any.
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

    /// The branches of a union that admit anything, or else the part itself.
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

    /// The rule for a part's strings as raw text followed by `closing`, if it has any. The text holds none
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
            None if demands_only(schema, &STRING) => text(part, Spelling::Raw)?,
            None => return Ok(None),
        };
        let unlike = unlike.map(|unlike| format!(" & ~{unlike}")).unwrap_or_default();
        Ok(Some(self.lark.lazy(&format!("(({text}) & ~({forbidden}){unlike}) {}", literal(closing)))))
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

    /// Python's own spellings of the schema's values that are of these `kinds`.
    fn python_forms(&self, schema: &Value, kinds: &BTreeSet<&str>) -> Option<String> {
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

    fn object(&mut self, part: &Part<'a>) -> Result<Option<String>, String> {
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

    /// An object that lists its properties has no others, unless it says so.
    fn members(&mut self, part: &Part<'a>, notation: &Notation) -> Result<String, String> {
        let (root, schema) = (&self.schema.root, part.schema);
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
                name += &format!(" & ({})", text(&part.beside(names), Spelling::Raw)?);
            }
            name.extend(listed.iter().map(|(taken, _)| format!(" & ~{}", literal(taken))));
            let rule = (notation.property)(self, &format!("({name})"), &part.below(others, "*"))?;
            members.others = Some(self.lark.rule(&rule));
        }
        (members.least, members.most) =
            (schema["minProperties"].as_u64().unwrap_or(0), schema["maxProperties"].as_u64());
        if members.least > 0 || members.most.is_some() {
            return members
                .counted(self.lark)
                .ok_or_else(|| part.error("no grammar matches its number of properties"));
        }
        let keeps_order = self.schema.exact && names.is_none();
        Ok(if keeps_order { members.in_order(self.lark) } else { members.in_any_order(self.lark) })
    }

    fn array(&mut self, part: &Part<'a>) -> Option<String> {
        let schema = part.schema;
        let (least, most) = (schema["minItems"].as_u64().unwrap_or(0), schema["maxItems"].as_u64());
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

    /// A grammar can keep items apart only if they come from a list.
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

    fn string(&mut self, part: &Part) -> Result<Option<String>, String> {
        if let Some(grammar) = &self.schema.text_grammar {
            return self.lark.nested(Embedded::new(grammar).quoted()?).map(Some);
        }
        if part.schema["pattern"].as_str().is_none_or(pattern::is_plain) {
            return Ok(None);
        }
        Ok(Some(self.lark.terminal(&format!(r#""\"" ({}) "\"""#, text(part, Spelling::Quoted)?))))
    }

    fn enclose(&mut self, opening: &str, body: &str, closing: &str) -> String {
        let opening = self.lark.terminal(&format!("{} /{JSON_WHITESPACE}/?", literal(opening)));
        format!(
            "{opening} {body} {}",
            self.lark.terminal(&format!("/{JSON_WHITESPACE}/? {}", literal(closing)))
        )
    }
}

/// The names that an object's schema mentions, each with the schema of its value.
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

/// The terminal for the characters of a string that has a pattern, a format or bounds on its length.
fn text(part: &Part, spelling: Spelling) -> Result<String, String> {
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

fn python_literal(value: &Value) -> Option<String> {
    Some(literal(&match value {
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::String(text) if !text.contains(['\'', '\\']) => format!("'{text}'"),
        _ => return None,
    }))
}
