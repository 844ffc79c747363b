//! Structured output: formats and schemas, written in llguidance's Lark for the worker to follow.

mod compiler;
mod embedded;
mod format;
mod gbnf;
pub mod lark;

mod pattern;
mod quoted;
mod rules;
mod schema;

pub use self::compiler::{Compiler, GrammarChecks};
pub use self::format::{Format, MAX_TEXT_BYTES, Shape};
pub use self::rules::{Notation, Part, Rules};
pub use self::schema::{Schema, parts};
