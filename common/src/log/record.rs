//! One log line.

use std::fmt;

use serde::{Deserialize, Serialize};
use tracing::field::{Field, Visit};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Text,
    Json,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Record {
    pub time: String,
    pub level: String,
    /// The process that wrote the line, such as `router` or `rank-0`.
    pub process: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
    pub message: String,
}

impl Record {
    pub fn now(level: &str, process: &str, message: String) -> Self {
        let time = format!("{:.6}", jiff::Timestamp::now());
        Self { time, level: level.into(), process: process.into(), request_id: None, message }
    }

    /// Formats the record as exactly one line, with the control characters of its message escaped.
    pub fn line(&self, format: Format) -> String {
        if format == Format::Json {
            return serde_json::to_string(self).expect("a record is plain text") + "\n";
        }
        let mut line = format!("{} {:5} [{}] ", self.time, self.level, self.process);
        if let Some(id) = &self.request_id {
            line += &format!("[{id}] ");
        }
        for character in self.message.chars() {
            if character.is_control() {
                line.extend(character.escape_default())
            } else {
                line.push(character)
            }
        }
        line + "\n"
    }
}

impl Visit for Record {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "request_id" => self.request_id = Some(format!("{value:?}")),
            _ => self.message += &format!("{value:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_cannot_forge_a_line() {
        let line = Record::now("INFO", "router", "a\nb\x1b[0m é".into()).line(Format::Text);
        assert_eq!(line.find("Z "), Some("2026-01-01T00:00:00.000000".len()), "{line}");
        assert!(line.ends_with(" INFO  [router] a\\nb\\u{1b}[0m é\n"), "{line}");
    }
}
