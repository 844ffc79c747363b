//! Values as Python writes them. The `tojson` filter of transformers is `json.dumps`, while Jinja's own
//! sorts keys and escapes HTML, and either would change the prompt.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind};
use serde_json::Value;

use crate::text::ESCAPE;

struct JsonStyle {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

/// Returns what Python's `json.dumps(value, ensure_ascii=False)` does.
pub fn dumps(value: &Value) -> String {
    let item_separator = ", ".into();
    let key_separator = ": ".into();
    let mut out = String::new();
    let style =
        JsonStyle { ensure_ascii: false, sort_keys: false, indent: None, item_separator, key_separator };
    style.value(value, 0, &mut out);
    out
}

/// Returns Python's `str(value)`, which differs from Jinja's own text only in the exponents of floats.
pub fn string(value: &minijinja::Value) -> String {
    let repr = |item: &minijinja::Value| item.as_str().map_or_else(|| string(item), quote);
    let entry = |key| format!("{}: {}", repr(&key), repr(&value.get_item(&key).unwrap_or_default()));
    let join = |write: &dyn Fn(minijinja::Value) -> String| {
        value.try_iter().into_iter().flatten().map(write).collect::<Vec<_>>().join(", ")
    };
    let usual = value.to_string();
    match value.kind() {
        ValueKind::Number if !value.is_integer() => f64::try_from(value.clone()).map_or(usual, float),
        ValueKind::Seq if usual.starts_with('[') => format!("[{}]", join(&|item| repr(&item))),
        ValueKind::Map if usual.starts_with('{') => format!("{{{}}}", join(&entry)),
        _ => usual,
    }
}

/// Returns Python's `repr(text)`.
fn quote(text: &str) -> String {
    let mark = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let written = text.chars().map(|character| match character {
        '\\' | '\n' | '\r' | '\t' => character.escape_default().to_string(),
        _ if character == mark => format!("\\{mark}"),
        _ if character.is_control() || character == '\u{a0}' => format!("\\x{:02x}", u32::from(character)),
        _ => character.into(),
    });
    format!("{mark}{}{mark}", written.collect::<String>())
}

pub fn tojson(
    value: &minijinja::Value,
    ensure_ascii: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    let invalid = |problem: String| Error::new(ErrorKind::InvalidOperation, format!("tojson: {problem}"));
    let indent = options.get::<Option<minijinja::Value>>("indent")?;
    let indent = indent.map(|indent| {
        indent.as_usize().map_or_else(|| indent.to_string(), |width| " ".repeat(width.min(64)))
    });
    let usual = || vec![if indent.is_some() { "," } else { ", " }.into(), ": ".into()];
    let separators = options.get::<Option<Vec<String>>>("separators")?.unwrap_or_else(usual);
    let [item_separator, key_separator] =
        separators.try_into().map_err(|_| invalid("expected two separators".into()))?;
    let style = JsonStyle {
        ensure_ascii: ensure_ascii.or(options.get("ensure_ascii")?).unwrap_or(false),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
        item_separator,
        key_separator,
    };
    options.assert_all_used()?;

    let mut value = serde_json::to_value(value).map_err(|error| invalid(error.to_string()))?;
    if style.sort_keys {
        value.sort_all_objects();
    }
    let mut out = String::new();
    style.value(&value, 0, &mut out);
    Ok(out)
}

impl JsonStyle {
    fn value(&self, value: &Value, depth: usize, out: &mut String) {
        match value {
            Value::Array(items) => {
                self.container(['[', ']'], items.iter().map(|item| (None, item)), depth, out)
            }
            Value::Object(map) => {
                self.container(['{', '}'], map.iter().map(|(key, item)| (Some(key), item)), depth, out)
            }
            Value::String(text) => self.string(text, out),
            Value::Number(number) if number.is_f64() => *out += &float(number.as_f64().unwrap_or_default()),
            other => *out += &other.to_string(),
        }
    }

    fn container<'a>(
        &self,
        [open, close]: [char; 2],
        entries: impl ExactSizeIterator<Item = (Option<&'a String>, &'a Value)>,
        depth: usize,
        out: &mut String,
    ) {
        let indent = self.indent.as_ref().filter(|_| entries.len() > 0);
        let new_line = |depth| indent.map_or(String::new(), |indent| format!("\n{}", indent.repeat(depth)));
        out.push(open);
        for (index, (key, item)) in entries.enumerate() {
            if index > 0 {
                *out += &self.item_separator;
            }
            *out += &new_line(depth + 1);
            if let Some(key) = key {
                self.string(key, out);
                *out += &self.key_separator;
            }
            self.value(item, depth + 1, out);
        }
        *out += &new_line(depth);
        out.push(close);
    }

    fn string(&self, text: &str, out: &mut String) {
        for character in Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' && character != ESCAPE {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    *out += &format!("\\u{unit:04x}");
                }
            } else {
                out.push(character);
            }
        }
    }
}

/// Writes a float. Python turns to an exponent where Rust does, but gives the exponent a sign and two digits.
fn float(value: f64) -> String {
    let text = format!("{value:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
