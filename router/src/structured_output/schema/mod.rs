//! A client's JSON schema, adjusted to what a grammar can enforce.
//!
//! An exact schema is only ever made narrower, and what cannot be enforced is an error that names the
//! property. Any other schema loses just the keywords that stand in the way.

mod one_of;
pub mod parts;

use serde_json::Value;

use self::parts::locations;
use super::pattern;

/// The most properties of an object or branches of a union. The time to compile grows much faster than their number.
const MAX_MEMBERS: usize = 1000;
/// The keywords that no grammar here enforces.
const UNSUPPORTED: [&str; 9] = [
    "not",
    "if",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
];

pub struct Schema {
    pub(super) root: Value,
    pub(super) exact: bool,
    /// Whether llguidance's own compiler can take the whole schema and lose nothing by it.
    pub(super) is_plain: bool,
    /// A Lark grammar that the schema's strings must match.
    pub(super) text_grammar: Option<String>,
}

impl Schema {
    pub fn new(mut root: Value, exact: bool) -> Result<Self, String> {
        let locations = locations(&root, "")?;
        let mut is_plain = exact;
        for location in &locations {
            let Some(schema) = root.pointer_mut(&location.pointer) else { continue };
            adjust(schema, exact).map_err(|problem| location.error(&problem))?;
            is_plain &= own_keyword(schema).is_none();
        }
        one_of::rewrite(&mut root, &locations, exact)?;
        // Only llguidance follows a reference to an anchor.
        is_plain |= locations.iter().any(|location| location.has_other_reference);
        Ok(Self { root, exact, is_plain, text_grammar: None })
    }

    pub fn with_text_grammar(self, lark: String) -> Self {
        Self { is_plain: false, text_grammar: Some(lark), ..self }
    }
}

/// Refuses a schema that has a keyword which only this module's own rules enforce. `path` leads to it.
pub(super) fn check_plain(schema: &Value, path: &str) -> Result<(), String> {
    for location in locations(schema, path)? {
        if let Some(keyword) = schema.pointer(&location.pointer).and_then(own_keyword) {
            return Err(location.error(&format!("no grammar matches its `{keyword}`")));
        }
    }
    Ok(())
}

/// Returns a keyword of `schema` that llguidance cannot take.
fn own_keyword(schema: &Value) -> Option<&'static str> {
    let has_odd_pattern = schema["pattern"].as_str().is_some_and(|pattern| !pattern::is_plain(pattern));
    let listed = ["uniqueItems", "propertyNames"].into_iter().find(|keyword| schema.get(keyword).is_some());
    listed.or(has_odd_pattern.then_some("pattern"))
}

fn adjust(schema: &mut Value, exact: bool) -> Result<(), String> {
    if parts::admits_nothing(schema) {
        *schema = false.into();
    }
    let Some(keywords) = schema.as_object_mut() else { return Ok(()) };
    let holds_one = keywords.get("maxItems").and_then(Value::as_u64).is_some_and(|most| most <= 1);
    keywords
        .retain(|keyword, value| !(demands_nothing(keyword, value) || holds_one && keyword == "uniqueItems"));
    for keyword in ["properties", "anyOf", "oneOf"] {
        let count = keywords
            .get(keyword)
            .and_then(|it| it.as_object().map(|map| map.len()).or(it.as_array().map(Vec::len)));
        if count > Some(MAX_MEMBERS) {
            return Err(format!("`{keyword}` has over {MAX_MEMBERS} entries"));
        }
    }
    for keyword in UNSUPPORTED {
        if keywords.shift_remove(keyword).is_some() && exact {
            return Err(format!("no grammar matches its `{keyword}`"));
        }
    }
    while let Some(keyword) = own_keyword(schema).filter(|_| !exact) {
        schema.as_object_mut().expect("it has keywords").shift_remove(keyword);
    }
    if let Some(pattern) = schema["format"].as_str().and_then(pattern::of_valid_dates_and_times)
        && schema.get("pattern").is_none()
    {
        schema["pattern"] = pattern.into();
    }
    Ok(())
}

/// Returns whether a keyword constrains nothing. Schema generators write such keywords, and llguidance would refuse
/// them.
fn demands_nothing(keyword: &str, value: &Value) -> bool {
    match keyword {
        "format" => value.as_str().is_some_and(|name| pattern::of_format(name).is_none()),
        "uniqueItems" => value.as_bool() == Some(false),
        "propertyNames" => parts::demands_only(value, &["type"]) && *value != false,
        "minimum" => value.as_f64().is_some_and(|bound| bound < -1e300),
        "maximum" => value.as_f64().is_some_and(|bound| bound > 1e300),
        "deprecated" | "contentSchema" => true,
        _ => false,
    }
}
