//! The grammar of tool calls in each syntax, from just after the opening marker.

use serde_json::{Map, Value, json};

use super::lark::{ANY, Lark, literal};
use crate::chat::{CallSyntax, Tool, Tools};

const SPACE: &str = r"/[ \n]{0,2}/";
const END_PARAMETER: &str = r#""</｜DSML｜parameter>""#;
/// The keywords that demand nothing of a value.
const ANNOTATIONS: [&str; 6] = ["title", "description", "default", "examples", "deprecated", "$comment"];
/// The keywords by which a schema says more of an object than a list of its properties can.
const BEYOND_PROPERTIES: [&str; 15] = [
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "enum",
    "const",
    "patternProperties",
    "propertyNames",
    "minProperties",
    "maxProperties",
    "dependentRequired",
    "dependentSchemas",
    "dependencies",
];

/// A tool that is not strict is held to its schema only when a call is required.
pub fn write(lark: &mut Lark, syntax: CallSyntax, tools: &Tools) -> Result<String, String> {
    let mut calls = Vec::new();
    for tool in &tools.callable {
        let is_held = tool.strict || tools.required;
        let schema = if is_held { object_schema(tool)? } else { json!({"type": "object"}) };
        let name = literal(&format!("\"{}\"", tool.name));
        calls.push(match syntax {
            CallSyntax::Hermes => {
                let head = lark.terminal(&format!(r#"{SPACE} /\{{"name": ?/ {name} /, ?"arguments": ?/"#));
                format!("{head} {}", lark.json(schema, tool.strict)?)
            }
            CallSyntax::Dsml => {
                let head = lark.terminal(&format!(r#"{SPACE} "<｜DSML｜invoke name=" {name} ">""#));
                let parameters = parameters(lark, &schema, tool.strict);
                format!("{head} {}", parameters.map_err(|problem| format!("{}: {problem}", tool.name))?)
            }
        });
    }
    let call = lark.rule(&calls.join(" | "));
    let mut tag = |before: &str, tag: &str| lark.terminal(&format!("{before} {SPACE} {}", literal(tag)));
    Ok(match syntax {
        CallSyntax::Hermes => {
            let (end, again) = (tag(r#""}""#, "</tool_call>"), tag("", "<tool_call>"));
            let more = if tools.parallel { format!("({again} {call} {end})*") } else { String::new() };
            format!("{call} {end} {more}")
        }
        CallSyntax::Dsml => {
            let (end, last) = (tag("", "</｜DSML｜invoke>"), tag("", "</｜DSML｜tool_calls>"));
            format!("({call} {end}){} {last}", if tools.parallel { "+" } else { "" })
        }
    })
}

/// Arguments are an object, and a function takes none but those that it lists, unless it says so.
fn object_schema(tool: &Tool) -> Result<Value, String> {
    let mut schema =
        if tool.parameters.is_null() { json!({"properties": {}}) } else { tool.parameters.clone() };
    if schema.get("type").is_some() && !admits(&schema, "object") {
        return Err(format!("the parameters of {} are not an object", tool.name));
    }
    schema["type"] = "object".into();
    let lists_all = schema["properties"].is_object()
        && required(&schema).all(|name| schema["properties"].get(name).is_some())
        && BEYOND_PROPERTIES.iter().all(|keyword| schema.get(keyword).is_none());
    if lists_all && schema.get("additionalProperties").is_none() {
        schema["additionalProperties"] = false.into();
    }
    Ok(schema)
}

fn admits(schema: &Value, kind: &str) -> bool {
    schema["type"] == kind
        || schema["type"].as_array().is_some_and(|kinds| kinds.iter().any(|each| each == kind))
}

fn required(schema: &Value) -> impl Iterator<Item = &str> {
    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// DSML has a tag for each property, so the top level of the schema is enforced here and not by llguidance.
fn parameters(lark: &mut Lark, root: &Value, exact: bool) -> Result<String, String> {
    let schema = resolve(root, root);
    if let Some(keyword) = BEYOND_PROPERTIES.iter().find(|keyword| schema.get(keyword).is_some()) {
        return Err(format!("this model's call syntax cannot enforce {keyword} at the top of a schema"));
    }
    let any = json!({});
    let others = schema.get("additionalProperties").unwrap_or(&any);
    let listed = schema["properties"].as_object().into_iter().flatten();
    let mut properties: Vec<_> = listed.map(|(name, property)| (name.as_str(), property)).collect();
    properties.extend(
        required(schema).filter(|name| schema["properties"].get(name).is_none()).map(|name| (name, others)),
    );

    let mut tag = |name: &str, property: &Value| {
        let head = lark.terminal(&format!(r#"{SPACE} "<｜DSML｜parameter name=\"" {name} "\" string=\"""#));
        value(lark, root, property, exact).map(|value| format!("({head} ({value}))"))
    };
    if properties.is_empty() && others != false {
        return Ok(tag(r#"/[^"\n]{1,64}/"#, others)? + "*");
    }
    let tags = properties.into_iter().filter(|(_, property)| *property != false).map(|(name, property)| {
        if name.contains('"') {
            return Err("this model's call syntax cannot have a quote in a parameter's name".into());
        }
        Ok(tag(&literal(name), property)?
            + if required(schema).any(|each| each == name) { " " } else { "? " })
    });
    tags.collect()
}

/// From inside the `string` attribute to the closing tag. A string that raw text cannot be held to, such
/// as one with a pattern, is written as JSON.
fn value(lark: &mut Lark, root: &Value, property: &Value, exact: bool) -> Result<String, String> {
    let resolved = resolve(root, property);
    let variants = resolved["anyOf"].as_array().filter(|_| has_only(resolved, &["anyOf"]));
    let variants = variants.map_or(std::slice::from_ref(resolved), Vec::as_slice);
    let mut forms = Vec::new();
    for text in variants.iter().filter_map(|variant| raw_string(resolve(root, variant))) {
        forms.push(format!(r#""true\">" {}"#, lark.lazy(&format!("({text}) {END_PARAMETER}"))));
    }
    if forms.is_empty() || resolved["type"] != "string" {
        forms
            .push(format!(r#""false\">" {} {END_PARAMETER}"#, lark.json(standalone(root, property), exact)?));
    }
    Ok(forms.join(" | "))
}

/// The lexeme for the strings that `schema` admits, if it is simple enough to have one.
fn raw_string(schema: &Value) -> Option<String> {
    if schema == false || schema.get("type").is_some() && !admits(schema, "string") {
        return None;
    }
    if has_only(schema, &["type", "minLength", "maxLength"]) {
        let bound = |key| schema[key].as_u64().map(|bound| bound.to_string());
        return Some(match (bound("minLength"), bound("maxLength")) {
            (None, None) => ANY.into(),
            (least, most) => format!(
                "/(?s:.{{{},{}}})/ & ~({ANY} {END_PARAMETER} {ANY})",
                least.unwrap_or("0".into()),
                most.unwrap_or_default()
            ),
        });
    }
    let values = match schema["enum"].as_array() {
        Some(values) if has_only(schema, &["type", "enum"]) => values,
        _ => std::slice::from_ref(schema.get("const").filter(|_| has_only(schema, &["type", "const"]))?),
    };
    let strings: Vec<_> = values.iter().filter_map(Value::as_str).map(literal).collect();
    (!strings.is_empty()).then(|| strings.join(" | "))
}

fn has_only(schema: &Value, keywords: &[&str]) -> bool {
    let mut keys = schema.as_object().into_iter().flat_map(Map::keys).map(String::as_str);
    keys.all(|key| keywords.contains(&key) || ANNOTATIONS.contains(&key))
}

/// What a schema that is nothing but a reference stands for.
fn resolve<'a>(root: &'a Value, schema: &'a Value) -> &'a Value {
    let own = if std::ptr::eq(root, schema) {
        &["$ref", "$defs", "definitions", "$schema", "type"][..]
    } else {
        &["$ref"]
    };
    let pointer =
        schema["$ref"].as_str().filter(|_| has_only(schema, own)).and_then(|to| to.strip_prefix('#'));
    pointer.and_then(|pointer| root.pointer(pointer)).unwrap_or(schema)
}

/// `part` of the schema `root`, with whatever its references point to.
fn standalone(root: &Value, part: &Value) -> Value {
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
    let (mut part, mut reached, mut definitions, mut index) = (part.clone(), Vec::new(), Map::new(), 0);
    repoint(&mut part, &mut reached);
    while index < reached.len() {
        // A reference to nothing stays one.
        if let Some(mut target) = root.pointer(&reached[index]).cloned() {
            if let Some(keywords) = target.as_object_mut() {
                keywords.retain(|key, _| !["$id", "$defs", "definitions"].contains(&key.as_str()));
            }
            repoint(&mut target, &mut reached);
            definitions.insert(index.to_string(), target);
        }
        index += 1;
    }
    if reached.is_empty() { part } else { json!({"allOf": [part], "$defs": definitions}) }
}
