//! Keeps a schema's dates and times to those that clients can parse. llguidance's own formats also admit the
//! year 0, February 29 of any year, and a 60th second in any minute.

use serde_json::Value;

/// These two only rule those out. The format does the rest.
const DATE: &str = concat!(
    r"(([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])-((0[13-9]|1\d)-\d\d|02-([01]\d|2[0-8]))",
    r"|(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)-02-29)",
);
const TIME: &str = r"\d\d:\d\d:[0-5]";

/// The keywords whose values are data, and those that hold schemas under names of the client's choice.
const DATA: [&str; 4] = ["const", "enum", "default", "examples"];
const NAMED: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];

pub fn narrow(schema: &mut Value) {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(narrow),
        Value::Object(keywords) => {
            for (keyword, value) in keywords.iter_mut().filter(|(key, _)| !DATA.contains(&key.as_str())) {
                match value {
                    Value::Object(named) if NAMED.contains(&keyword.as_str()) => {
                        named.values_mut().for_each(narrow)
                    }
                    _ => narrow(value),
                }
            }
            let pattern = match keywords.get("format").and_then(Value::as_str) {
                Some("date") => format!("^{DATE}"),
                Some("time") => format!("^{TIME}"),
                Some("date-time") => format!("^{DATE}[tT]{TIME}"),
                _ => return,
            };
            keywords.entry("pattern").or_insert(pattern.into());
        }
        _ => {}
    }
}
