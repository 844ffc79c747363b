//! The format that a request demands of its answer.

use serde_json::Value;

use super::gbnf;
use super::lark::{self, Lark, literal};
use super::rules::Rules;
use super::schema::Schema;

/// The size limit of a regular expression or of a grammar's own text, whose nesting takes stack to compile.
pub const MAX_TEXT_BYTES: usize = 128 << 10;

/// What the answer must match.
pub struct Format {
    /// The field in which the request asks for the format.
    pub field: &'static str,
    pub shape: Shape,
}

pub enum Shape {
    Object,
    Schema(Value),
    Regex(String),
    Choice(Vec<String>),
    /// A grammar in Lark or GBNF.
    Grammar(String),
}

impl Format {
    pub fn schema(&self) -> Option<&Value> {
        if let Shape::Schema(schema) = &self.shape { Some(schema) } else { None }
    }

    /// Adds the format's rules to `lark`, and returns the name by which `lark` refers to them.
    pub fn add_to(&self, lark: &mut Lark) -> Result<String, String> {
        Ok(match &self.shape {
            Shape::Regex(text) | Shape::Grammar(text) if text.len() > MAX_TEXT_BYTES => {
                return Err(format!("it is over the limit of {} KiB", MAX_TEXT_BYTES >> 10));
            }
            Shape::Object => lark.json(serde_json::json!({"type": "object"}), true)?,
            Shape::Schema(schema @ (Value::Object(_) | Value::Bool(true))) => {
                Rules::new(lark, &Schema::new(schema.clone(), true)?).json()?
            }
            Shape::Schema(_) => return Err("expected a JSON schema object".into()),
            Shape::Regex(pattern) => lark.terminal(&lark::regex(pattern)),
            Shape::Choice(choices) if choices.is_empty() => return Err("expected at least one choice".into()),
            Shape::Choice(choices) => {
                lark.terminal(&choices.iter().map(|choice| literal(choice)).collect::<Vec<_>>().join(" | "))
            }
            Shape::Grammar(text) if gbnf::is_gbnf(text) => lark.nested(gbnf::to_lark(text)?)?,
            Shape::Grammar(text) => lark.nested(text.clone())?,
        })
    }
}
