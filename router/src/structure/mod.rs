//! Structured output: one grammar for all that a request's output must be, from its thinking to its
//! answer's format and its tool calls. It is written in llguidance's Lark, and followed by the worker.

mod calendar;
mod calls;
mod gbnf;
mod lark;

use std::sync::Arc;
use std::time::Duration;

use pypto_grammar::{Guide, Vocabulary};
use pypto_proto::Grammar;
use serde_json::Value;

use self::lark::{ANY, Lark, literal};
use crate::chat::{Layout, Thinking, Tools};
use crate::error::{RequestError, invalid};

const MAX_GRAMMAR_BYTES: usize = 1 << 20;
/// Of a regular expression or a grammar's own text, whose nesting takes stack to compile.
const MAX_TEXT_BYTES: usize = 128 << 10;
/// llguidance's own limits end most explosive grammars far sooner.
const COMPILE_TIME: Duration = Duration::from_secs(5);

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
            Shape::Object => lark.json(serde_json::json!({"type": "object"}), true),
            Shape::Schema(schema @ (Value::Object(_) | Value::Bool(true))) => lark.json(schema.clone(), true),
            Shape::Schema(_) => return Err("expected a JSON schema object".into()),
            Shape::Regex(pattern) => lark.terminal(&lark::regex(pattern)),
            Shape::Choice(choices) if choices.is_empty() => return Err("expected at least one choice".into()),
            Shape::Choice(choices) => {
                lark.terminal(&choices.iter().map(|choice| literal(choice)).collect::<Vec<_>>().join(" | "))
            }
            Shape::Grammar(text) if gbnf::is_gbnf(text) => lark.nested(gbnf::to_lark(text)?),
            Shape::Grammar(text) => lark.nested(text.clone()),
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
        let attempt = |field, layout, tools: &Tools, with_loose_schemas| {
            let grammar =
                write(layout, tools, format, with_loose_schemas).and_then(|source| self.check(source));
            grammar.map(Some).map_err(|problem| invalid(field, format!("it cannot be enforced: {problem}")))
        };
        if let Some(format) = format {
            // Alone first, since free thinking or a call would hide that nothing can match it.
            let alone = attempt(format.field, Layout::default(), &Tools::default(), true)?;
            if layout.calls.is_none() && matches!(layout.thinking, Thinking::Never | Thinking::Off) {
                return Ok(alone);
            }
        } else if !tools.need_a_grammar() {
            return Ok(None);
        }
        let field = format.filter(|_| layout.calls.is_none()).map_or("tools", |format| format.field);
        // A tool that is not strict is never refused for its schema.
        let has_loose = tools.required && tools.callable.iter().any(|tool| !tool.strict);
        match attempt(field, layout, tools, true) {
            Err(_) if has_loose => attempt(field, layout, tools, false),
            outcome => outcome,
        }
    }

    fn check(&self, source: String) -> Result<Grammar, String> {
        if source.len() > MAX_GRAMMAR_BYTES {
            return Err(format!("its grammar is over the limit of {} MiB", MAX_GRAMMAR_BYTES >> 20));
        }
        if self.end_tokens.is_empty() {
            return Err("the checkpoint has no end-of-sequence token".into());
        }
        self.vocabulary.load().map_err(|error| format!("{error:#}"))?;
        let grammar = Grammar { source, end_tokens: self.end_tokens.into(), ignore_eos: false };
        Guide::start(Arc::clone(self.vocabulary), grammar.clone(), Vec::new()).mask(COMPILE_TIME)?;
        Ok(grammar)
    }
}

fn write(
    layout: Layout,
    tools: &Tools,
    format: Option<&Format>,
    with_loose_schemas: bool,
) -> Result<String, String> {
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
        answers.push(format!("{opening} {}", calls::write(&mut lark, syntax, tools, with_loose_schemas)?));
    }
    answers.extend(text.filter(|_| !tools.required));
    Ok(lark.finish(&format!("{thinking} ({})", answers.join(" | "))))
}
