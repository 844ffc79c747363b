//! Adjusts a client's JSON schema to what llguidance should enforce.

use serde_json::Value;

/// The time to compile an object grows much faster than this number.
const MAX_PROPERTIES: usize = 1000;
/// Any other format is only an annotation.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
/// The formats also admit the year 0, February 29 of any year and a 60th second, which clients cannot parse.
/// These two only rule those out.
const DATE: &str = concat!(
    r"(([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])-((0[13-9]|1\d)-\d\d|02-([01]\d|2[0-8]))",
    r"|(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)-02-29)",
);
const TIME: &str = r"\d\d:\d\d:[0-5]";

/// The keywords whose values are data, and those that hold schemas under names of the client's choice.
const DATA: [&str; 4] = ["const", "enum", "default", "examples"];
const NAMED: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];

pub fn adjust(schema: &mut Value) -> Result<(), String> {
    let keywords = match schema {
        Value::Array(schemas) => return schemas.iter_mut().try_for_each(adjust),
        Value::Object(keywords) => keywords,
        _ => return Ok(()),
    };
    keywords.retain(|keyword, value| !demands_nothing(keyword, value));
    for (keyword, value) in keywords.iter_mut().filter(|(key, _)| !DATA.contains(&key.as_str())) {
        match value {
            Value::Object(named) if keyword == "properties" && named.len() > MAX_PROPERTIES => {
                return Err(format!("an object has over {MAX_PROPERTIES} properties"));
            }
            Value::Object(named) if NAMED.contains(&keyword.as_str()) => {
                named.values_mut().try_for_each(adjust)?
            }
            _ => adjust(value)?,
        }
    }
    let pattern = match keywords.get("format").and_then(Value::as_str) {
        Some("date") => format!("^{DATE}"),
        Some("time") => format!("^{TIME}"),
        Some("date-time") => format!("^{DATE}[tT]{TIME}"),
        _ => return Ok(()),
    };
    keywords.entry("pattern").or_insert(pattern.into());
    Ok(())
}

/// Schema generators write these, and llguidance would refuse them.
fn demands_nothing(keyword: &str, value: &Value) -> bool {
    match keyword {
        "format" => value.as_str().is_some_and(|name| !FORMATS.contains(&name)),
        "uniqueItems" => value.as_bool() == Some(false),
        "propertyNames" => *value == serde_json::json!({"type": "string"}),
        "minimum" => value.as_f64().is_some_and(|bound| bound < -1e300),
        "maximum" => value.as_f64().is_some_and(|bound| bound > 1e300),
        _ => false,
    }
}
