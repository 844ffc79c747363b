//! Estimates the memory that JSON takes as a tree, which can be a hundred times its text.

use serde_json::Value;

/// A conversation is copied when it is read, when it is normalised, when it is escaped and for its template.
pub const TREE_COPIES: usize = 4;

/// A list or an object has room for four entries to begin with, and for up to twice its length later.
const ITEM_BYTES: usize = 2 * size_of::<Value>();
const KEY_BYTES: usize = 2 * (size_of::<String>() + 2 * size_of::<usize>()) + ALLOCATION_BYTES;
const CONTAINER_BYTES: usize = 2 * ITEM_BYTES + 2 * KEY_BYTES;
const ALLOCATION_BYTES: usize = 32;

/// Returns the most memory that parsing `text` takes. The text need not be valid.
pub fn parsing_bytes(text: &[u8]) -> usize {
    let mut total = 2 * text.len();
    let mut in_string = false;
    let mut is_escaped = false;
    for &byte in text {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'"' => in_string = !in_string,
            b'\\' => is_escaped = true,
            _ if in_string => {}
            b',' => total += ITEM_BYTES,
            b':' => total += KEY_BYTES,
            b'[' | b'{' => total += CONTAINER_BYTES,
            _ => {}
        }
    }
    total
}

/// Returns the memory that a copy of `value` takes. A string that holds JSON, as a call's arguments do, counts as if it
/// were parsed.
pub fn tree_bytes(value: &Value) -> usize {
    fn inside(value: &Value, key: &str) -> usize {
        match value {
            Value::String(text) if key == "arguments" || key.contains("json") => {
                parsing_bytes(text.as_bytes())
            }
            Value::String(text) => text.len() + ALLOCATION_BYTES,
            Value::Array(items) => {
                items.iter().map(|item| size_of::<Value>() + inside(item, "")).sum::<usize>()
                    + ALLOCATION_BYTES
            }
            Value::Object(map) => {
                map.iter()
                    .map(|(key, item)| size_of::<Value>() + KEY_BYTES + key.len() + inside(item, key))
                    .sum::<usize>()
                    + 2 * ALLOCATION_BYTES
            }
            _ => 0,
        }
    }
    inside(value, "")
}
