//! One log line.

use std::fmt::{self, Write};

use serde::{Deserialize, Serialize};
use tracing::field::{Field, Visit};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Text,
    Json,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Record {
    pub time: String,
    pub level: String,
    /// `router` or `rank-N`.
    pub process: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
    pub message: String,
}

impl Record {
    pub fn now(level: &str, process: &str, message: String) -> Self {
        let mut time = String::new();
        let _ = SystemTime.format_time(&mut Writer::new(&mut time));
        Self { time, level: level.into(), process: process.into(), request_id: None, message }
    }

    /// Always exactly one line: control characters in the message are escaped.
    pub fn line(&self, format: Format) -> String {
        if format == Format::Json {
            return serde_json::to_string(self).expect("a record is plain text") + "\n";
        }
        let mut line = format!("{} {:5} [{}] ", self.time, self.level, self.process);
        if let Some(id) = &self.request_id {
            let _ = write!(line, "[{id}] ");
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
            _ => _ = write!(self.message, "{value:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_cannot_forge_a_line() {
        let line = Record::now("INFO", "router", "a\nb\x1b[0m é".into()).line(Format::Text);
        assert!(line.ends_with(" INFO  [router] a\\nb\\u{1b}[0m é\n"), "{line}");
    }
}
