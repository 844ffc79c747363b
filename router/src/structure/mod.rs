//! Structured output: formats and schemas, written in llguidance's Lark for the worker to follow.

mod embedded;
mod gbnf;
pub mod lark;
mod members;
mod pattern;
mod quoted;
mod rules;
mod schema;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use pypto_grammar::{Guide, Vocabulary};
use pypto_proto::Grammar;
use serde_json::Value;

use self::lark::{Lark, literal};
pub use self::rules::{Notation, Part, Rules};
pub use self::schema::{Schema, parts};
use crate::error::RequestError;

/// Of a regular expression or a grammar's own text, whose nesting takes stack to compile.
pub const MAX_TEXT_BYTES: usize = 128 << 10;
/// llguidance's own limits end most explosive grammars far sooner.
const COMPILE_TIME: Duration = Duration::from_secs(5);
/// A compilation cannot be stopped. While this many are running past their time, no other starts.
const MAX_OVERDUE: usize = 2;

static OVERDUE: AtomicUsize = AtomicUsize::new(0);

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

/// Tries the grammars of one request, before a worker gets any.
pub struct Compiler<'a> {
    vocabulary: &'a Arc<Vocabulary>,
    end_tokens: &'a [u32],
    due: Instant,
}

impl<'a> Compiler<'a> {
    pub fn new(vocabulary: &'a Arc<Vocabulary>, end_tokens: &'a [u32]) -> Result<Self, RequestError> {
        if OVERDUE.load(Ordering::Relaxed) >= MAX_OVERDUE {
            return Err(RequestError::Overloaded);
        }
        // Reading the vocabulary does not count against the time limit. If it fails, so does each check.
        let _ = vocabulary.load();
        Ok(Self { vocabulary, end_tokens, due: Instant::now() + COMPILE_TIME })
    }

    pub fn check(&self, source: String) -> Result<Grammar, String> {
        if self.end_tokens.is_empty() {
            return Err("the checkpoint has no end-of-sequence token".into());
        }
        let left = self.due.checked_duration_since(Instant::now()).ok_or("it takes too long to compile")?;
        let grammar = Grammar { source, end_tokens: self.end_tokens.into(), ignore_eos: false };
        let mut guide = Guide::start(Arc::clone(self.vocabulary), grammar.clone(), Vec::new());
        let outcome = guide.mask(left).map(|_| grammar).map_err(String::from);
        if self.is_overdue() {
            OVERDUE.fetch_add(1, Ordering::Relaxed);
            std::thread::spawn(move || {
                guide.end();
                OVERDUE.fetch_sub(1, Ordering::Relaxed);
            });
        }
        outcome
    }

    pub fn is_overdue(&self) -> bool {
        Instant::now() >= self.due
    }
}
