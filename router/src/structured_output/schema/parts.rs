//! Finds the parts of a JSON schema, follows its references, and says what a part admits.

use std::collections::{BTreeSet, HashSet, VecDeque};

use serde_json::{Map, Value, json};

use crate::error::brief;

/// Every part keeps its own pointer, so long ones would multiply the size of a schema.
const MAX_POINTER_BYTES: usize = 2048;
const MAX_PARTS: usize = 50_000;
pub const TYPES: [&str; 6] = ["null", "boolean", "number", "string", "array", "object"];
/// The keywords that demand something of a value. Any other is an annotation.
#[rustfmt::skip]
const DEMANDING: [&str; 30] = [
    "$ref", "allOf", "anyOf", "oneOf", "const", "enum", "type",
    "items", "additionalItems", "prefixItems", "minItems", "maxItems", "uniqueItems",
    "properties", "additionalProperties", "patternProperties", "propertyNames", "required", "minProperties", "maxProperties",
    "minLength", "maxLength", "pattern", "format",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "$recursiveRef",
];

/// Where a part of a schema is.
pub struct Location {
    pub pointer: String,
    /// The path to the value that the part describes, as in `order.items[].price`.
    path: String,
    /// Whether the part has a `$ref` that is no pointer into the schema.
    pub has_other_reference: bool,
}

impl Location {
    pub fn error(&self, problem: &str) -> String {
        at(&self.path, problem)
    }
}

pub fn at(path: &str, problem: &str) -> String {
    if path.is_empty() { problem.into() } else { format!("property `{path}`: {problem}") }
}

pub fn path_to(path: &str, name: &str) -> String {
    brief(&if path.is_empty() { name.into() } else { format!("{path}.{name}") })
}

/// Returns every part that `root` uses, once each. `path` leads to `root`.
pub fn locations(root: &Value, path: &str) -> Result<Vec<Location>, String> {
    let mut found = Vec::new();
    let mut seen = HashSet::new();
    let mut queue = VecDeque::from([(String::new(), path.to_owned())]);
    let mut lists_definitions = false;
    while let Some((pointer, path)) = queue.pop_front() {
        if pointer.len() > MAX_POINTER_BYTES || found.len() + queue.len() > MAX_PARTS {
            return Err("it is too large, or nested too deeply".into());
        }
        let Some(schema) = root.pointer(&pointer).filter(|_| seen.insert(pointer.clone())) else { continue };
        let reference = target(root, schema).map(|(pointer, _)| pointer);
        let has_other_reference = reference.is_none() && schema["$ref"].is_string();
        queue.extend(reference.map(|pointer| (pointer.into(), path.clone())));
        if has_other_reference && !std::mem::replace(&mut lists_definitions, true) {
            for keyword in ["$defs", "definitions"] {
                let names = root[keyword].as_object().into_iter().flat_map(Map::keys);
                queue.extend(names.map(|name| (format!("/{keyword}/{}", escape(name)), brief(name))));
            }
        }
        for (keyword, value) in schema.as_object().into_iter().flatten() {
            let below = format!("{pointer}/{keyword}");
            let path = match keyword.as_str() {
                "allOf" | "anyOf" | "oneOf" | "properties" | "patternProperties" | "propertyNames" => {
                    path.clone()
                }
                "items" | "prefixItems" | "additionalItems" => brief(&format!("{path}[]")),
                "additionalProperties" => path_to(&path, "*"),
                _ => continue,
            };
            match value {
                Value::Array(list) => queue.extend(
                    (0..list.len().min(MAX_PARTS)).map(|index| (format!("{below}/{index}"), path.clone())),
                ),
                Value::Object(named) if keyword == "properties" || keyword == "patternProperties" => {
                    queue.extend(
                        named
                            .keys()
                            .take(MAX_PARTS)
                            .map(|name| (format!("{below}/{}", escape(name)), path_to(&path, name))),
                    );
                }
                _ => queue.push_back((below, path)),
            }
        }
        found.push(Location { pointer, path, has_other_reference });
    }
    Ok(found)
}

fn escape(name: &str) -> String {
    name.replace('~', "~0").replace('/', "~1")
}

/// Returns the pointer in the `$ref` of `schema`, and the part of `root` that is there.
pub fn target<'a>(root: &'a Value, schema: &'a Value) -> Option<(&'a str, &'a Value)> {
    let pointer = schema["$ref"].as_str()?.strip_prefix('#')?;
    Some((pointer, root.pointer(pointer)?))
}

/// Returns what a schema stands for that only wraps another, with `$ref` or `allOf`.
pub fn resolve<'a>(root: &'a Value, mut schema: &'a Value) -> &'a Value {
    // The references may go round in a circle.
    for _ in 0..16 {
        schema = match (target(root, schema), schema["allOf"].as_array().map(Vec::as_slice)) {
            (Some((_, target)), _) if wraps(schema, "$ref", target) => target,
            (_, Some([only])) if wraps(schema, "allOf", only) => only,
            _ => break,
        };
    }
    schema
}

fn wraps(schema: &Value, keyword: &str, inner: &Value) -> bool {
    demands_only(schema, &[keyword, "type"]) && schema.get("type").is_none_or(|kind| *kind == inner["type"])
}

pub fn demands_only(schema: &Value, keywords: &[&str]) -> bool {
    let mut keys = schema.as_object().into_iter().flat_map(Map::keys).map(String::as_str);
    keys.all(|key| keywords.contains(&key) || !DEMANDING.contains(&key))
}

pub fn required(schema: &Value) -> impl Iterator<Item = &str> {
    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// Returns the schema of a property of `object`, whether or not it is listed.
pub fn property<'a>(object: &'a Value, name: &str) -> &'a Value {
    let unlisted = object.get("additionalProperties").filter(|_| object.get("patternProperties").is_none());
    object["properties"].get(name).or(unlisted).unwrap_or(&Value::Null)
}

/// Returns whether no value matches the schema. zod writes `{"not": {}}` for the absence of an optional value.
pub fn admits_nothing(schema: &Value) -> bool {
    *schema == false || schema["not"] == true || schema["not"].as_object().is_some_and(Map::is_empty)
}

/// Returns the values in the schema's `enum` or `const`.
pub fn values(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}

/// Returns the names in the schema's `type`.
pub fn declared_types(schema: &Value) -> Vec<&str> {
    let kinds = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
    kinds.iter().filter_map(Value::as_str).collect()
}

pub fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// Returns the types that a value of `part` can have, or more. An integer counts as a number.
pub fn types<'a>(root: &'a Value, part: &'a Value) -> BTreeSet<&'a str> {
    let mut found = BTreeSet::<&str>::new();
    let mut seen = HashSet::new();
    let mut stack = vec![part];
    while let Some(schema) = stack.pop() {
        if !seen.insert(std::ptr::from_ref(schema)) || admits_nothing(schema) {
            continue;
        }
        let declared = declared_types(schema);
        let branches = ["anyOf", "oneOf", "allOf"].into_iter().find_map(|keyword| schema[keyword].as_array());
        match (values(schema), target(root, schema), branches) {
            (Some(values), ..) => found.extend(values.iter().map(|value| -> &str { type_of(value) })),
            _ if !declared.is_empty() => {
                found
                    .extend(declared.into_iter().map(|kind| if kind == "integer" { "number" } else { kind }));
            }
            (_, Some((_, target)), _) => stack.push(target),
            (.., Some(branches)) => stack.extend(branches),
            _ => found.extend(TYPES),
        }
    }
    found
}

/// Returns `part` of the schema `root` as a schema of its own, with whatever its references point to.
pub fn standalone(root: &Value, part: &Value) -> Value {
    fn repoint(value: &mut Value, reached: &mut Vec<String>) {
        let here =
            value.get("$ref").and_then(Value::as_str).and_then(|to| to.strip_prefix('#')).map(String::from);
        if let Some(pointer) = here {
            let index = reached.iter().position(|known| *known == pointer).unwrap_or(reached.len());
            if index == reached.len() {
                reached.push(pointer);
            }
            value["$ref"] = format!("#/$defs/{index}").into();
        }
        match value {
            Value::Object(map) => map.values_mut().for_each(|below| repoint(below, reached)),
            Value::Array(items) => items.iter_mut().for_each(|below| repoint(below, reached)),
            _ => {}
        }
    }
    let without_annotations = |schema: &Value| match schema {
        Value::Object(keywords) => {
            let demanding = keywords.iter().filter(|(key, _)| DEMANDING.contains(&key.as_str()));
            demanding.map(|(key, value)| (key.clone(), value.clone())).collect()
        }
        other => other.clone(),
    };
    let mut part = without_annotations(part);
    let mut reached = Vec::new();
    let mut definitions = Map::new();
    let mut index = 0;
    repoint(&mut part, &mut reached);
    while index < reached.len() {
        // A reference to nothing stays one.
        if let Some(mut target) = root.pointer(&reached[index]).map(without_annotations) {
            repoint(&mut target, &mut reached);
            definitions.insert(index.to_string(), target);
        }
        index += 1;
    }
    if reached.is_empty() { part } else { json!({"allOf": [part], "$defs": definitions}) }
}
