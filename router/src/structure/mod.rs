//! Structured output: one grammar for all that a request's output must be, from its thinking to its
//! answer's format and its tool calls. It is written in llguidance's Lark, and followed by the worker.

mod calls;
mod gbnf;
mod lark;
mod schema;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use pypto_grammar::{Guide, Vocabulary};
use pypto_proto::Grammar;
use serde_json::Value;

use self::lark::{ANY, Lark, literal};
use crate::chat::{Layout, Thinking, Tool, Tools};
use crate::error::{RequestError, invalid};

/// Of a regular expression or a grammar's own text, whose nesting takes stack to compile.
const MAX_TEXT_BYTES: usize = 128 << 10;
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
    fn add_to(&self, lark: &mut Lark) -> Result<String, String> {
        Ok(match &self.shape {
            Shape::Regex(text) | Shape::Grammar(text) if text.len() > MAX_TEXT_BYTES => {
                return Err(format!("it is over the limit of {} KiB", MAX_TEXT_BYTES >> 10));
            }
            Shape::Object => lark.json(serde_json::json!({"type": "object"}), true)?,
            Shape::Schema(schema @ (Value::Object(_) | Value::Bool(true))) => {
                lark.json(schema.clone(), true)?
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

/// Makes grammars, and tries each before a worker gets it.
pub struct Compiler<'a> {
    pub vocabulary: &'a Arc<Vocabulary>,
    pub end_tokens: &'a [u32],
}

impl Compiler<'_> {
    /// `None` if the output is free.
    pub fn compile(
        &self,
        layout: Layout,
        tools: &Tools,
        format: Option<&Format>,
    ) -> Result<Option<Grammar>, RequestError> {
        if format.is_none() && !tools.need_a_grammar() {
            return Ok(None);
        }
        if OVERDUE.load(Ordering::Relaxed) >= MAX_OVERDUE {
            return Err(RequestError::Overloaded);
        }
        let field = format.filter(|_| layout.calls.is_none()).map_or("tools", |format| format.field);
        let refusal =
            |field: &str, problem: String| invalid(field, format!("it cannot be enforced: {problem}"));
        self.vocabulary.load().map_err(|error| refusal(field, format!("{error:#}")))?;
        let due = Instant::now() + COMPILE_TIME;
        let attempt = |layout: Layout, tools: &Tools, format: Option<&Format>| -> Result<Grammar, String> {
            self.check(write(layout, tools, format)?, due)
        };
        if let Some(format) = format {
            // Alone first, since free thinking or a call would hide that nothing can match it.
            let alone = attempt(Layout::default(), &Tools::default(), Some(format));
            let alone = alone.map_err(|problem| refusal(format.field, problem))?;
            if layout.calls.is_none() && matches!(layout.thinking, Thinking::Never | Thinking::Off) {
                return Ok(Some(alone));
            }
        }
        let mut grammar = attempt(layout, tools, format);
        if grammar.is_err() && tools.required && Instant::now() < due {
            // A tool that is not strict loses a schema that cannot be enforced, and the others keep theirs.
            let requiring = |callable: Vec<Tool>| Tools { shown: Vec::new(), callable, ..*tools };
            let mut callable = tools.callable.clone();
            for tool in callable.iter_mut().filter(|tool| !tool.strict) {
                if attempt(layout, &requiring(vec![tool.clone()]), None).is_err() {
                    tool.parameters = serde_json::json!({});
                }
            }
            grammar = attempt(layout, &requiring(callable), format);
        }
        grammar.map(Some).map_err(|problem| refusal(field, problem))
    }

    fn check(&self, source: String, due: Instant) -> Result<Grammar, String> {
        if self.end_tokens.is_empty() {
            return Err("the checkpoint has no end-of-sequence token".into());
        }
        let left = due.checked_duration_since(Instant::now()).ok_or("it takes too long to compile")?;
        let grammar = Grammar { source, end_tokens: self.end_tokens.into(), ignore_eos: false };
        let mut guide = Guide::start(Arc::clone(self.vocabulary), grammar.clone(), Vec::new());
        let outcome = guide.mask(left).map(|_| grammar).map_err(String::from);
        if Instant::now() >= due {
            OVERDUE.fetch_add(1, Ordering::Relaxed);
            std::thread::spawn(move || {
                guide.end();
                OVERDUE.fetch_sub(1, Ordering::Relaxed);
            });
        }
        outcome
    }
}

fn write(layout: Layout, tools: &Tools, format: Option<&Format>) -> Result<String, String> {
    let mut lark = Lark::default();
    let gap = if layout.padded { r" /\n{1,2}/?" } else { "" };
    let thinking = match layout.thinking {
        Thinking::Never | Thinking::Off => String::new(),
        Thinking::Optional => format!("({}{gap})?", lark.lazy(&format!(r#""<think>" {ANY} "</think>""#))),
        Thinking::Begun => lark.lazy(&format!(r#"{ANY} "</think>""#)) + gap,
    };

    let mut answers = Vec::new();
    let text = format.map(|format| format.add_to(&mut lark)).transpose()?;
    if let Some(syntax) = layout.calls {
        let lead = if tools.required || text.is_some() {
            lark.terminal(r"/\n{0,2}/")
        } else {
            // The parser takes a leading `<think>` for thinking, in which no call counts.
            let free = lark.terminal(&format!(r"{ANY} & ~/\s*<think>(?s:.*)/"));
            answers.push(free.clone());
            free
        };
        let opening = lark.lazy(&format!("{lead} {}", literal(syntax.opening())));
        answers.push(format!("{opening} {}", calls::write(&mut lark, syntax, tools)?));
    }
    answers.extend(text.filter(|_| !tools.required));
    lark.finish(&format!("{thinking} ({})", answers.join(" | ")))
}
