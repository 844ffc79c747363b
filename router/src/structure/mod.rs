//! Structured output: formats and schemas, written in llguidance's Lark for the worker to follow.

mod compiler;
mod embedded;
mod gbnf;
pub mod lark;
mod members;
mod pattern;
mod quoted;
mod rules;
mod schema;

use serde_json::Value;

pub use self::compiler::{Compiler, GrammarChecks};
use self::lark::{Lark, literal};
pub use self::rules::{Notation, Part, Rules};
pub use self::schema::{Schema, parts};

/// Of a regular expression or a grammar's own text, whose nesting takes stack to compile.
pub const MAX_TEXT_BYTES: usize = 128 << 10;

/// What the answer must match.
pub struct Format {
    /// Where the request asks for it.
    pub field: &'static str,
    pub shape: Shape,
}

pub enum Shape {
    Object,
    Schema(Value),
    Regex(String),
    Choice(Vec<String>),
    /// In Lark or GBNF.
    Grammar(String),
}

impl Format {
    pub fn schema(&self) -> Option<&Value> {
        if let Shape::Schema(schema) = &self.shape { Some(schema) } else { None }
    }

    /// The name by which `lark` refers to it.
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
