//! The syntaxes in which models write tool calls. Each is one file, which says how a call is read, how it is
//! written, and what its grammar is. A new one is added to [`SYNTAXES`], and is then found from templates,
//! offered by `--tool-call-parser` and covered by the parser's property tests.

mod dsml;
mod held;
mod hermes;
mod json_reader;
mod lenient_json;
mod lenient_string;
mod llama3_json;
mod pythonic;
mod qwen3_xml;
mod tag_reader;
mod unmarked;

use std::sync::Arc;

use serde_json::{Map, Value};

pub use self::dsml::DSML;
pub use self::held::{CallGrammar, HeldTool, Start};
pub use self::hermes::HERMES;
use super::parser::Output;
use super::tools::{Tool, full_name};

/// A syntax comes before another whose openings are among its own.
static SYNTAXES: [&CallSyntax; 5] =
    [&qwen3_xml::QWEN3_XML, &HERMES, &llama3_json::LLAMA3_JSON, &pythonic::PYTHONIC, &DSML];

#[derive(Debug)]
pub struct CallSyntax {
    /// The first is vLLM's name for its parser, and the others are aliases.
    pub names: &'static [&'static str],
    /// The texts with which a call can start.
    pub(super) openings: &'static [&'static str],
    /// The tokens of its markup, which some tokenizers call special.
    pub(super) tokens: &'static [&'static str],
    /// Makes a reader for what starts with one of the openings.
    pub(super) read: fn(opening: &str, tools: Arc<[Tool]>) -> Box<dyn Reader>,
    pub(super) write: fn(&[PastCall]) -> String,
    /// Writes the rules for each way in which calls can start.
    pub(super) grammar: fn(CallGrammar) -> Result<Vec<Start>, String>,
}

impl CallSyntax {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        SYNTAXES.into_iter()
    }
}

/// Reads calls, from their opening on. What it has not settled in `out` becomes text when it stops.
pub(super) trait Reader: Send {
    /// When the calls are over, it returns how many of the last bytes belong to what follows them.
    fn push(&mut self, character: char, out: &mut Output) -> Option<usize>;

    /// The model has ended its output, so whatever it left open is closed.
    fn finish(&mut self, out: &mut Output);

    /// Reads text that was held back. If the calls end inside it, the rest belongs to what follows them.
    fn replay(&mut self, text: &str, out: &mut Output) -> Option<usize> {
        let mut rest = text.chars();
        let unread = rest.find_map(|character| self.push(character, out))?;
        Some(unread + rest.as_str().len())
    }
}

/// A call in a conversation's history.
pub(super) struct PastCall {
    pub name: String,
    pub arguments: Map<String, Value>,
}

impl PastCall {
    /// `calls` are in OpenAI's shape. Arguments that are no object become the value of one.
    pub fn all(calls: &[Value]) -> Vec<Self> {
        let read = |function: &Value| Self {
            name: function["name"].as_str().unwrap_or_default().into(),
            arguments: match function["arguments"].clone() {
                Value::Object(arguments) => arguments,
                unparsed => Map::from_iter([("arguments".into(), unparsed)]),
            },
        };
        calls.iter().map(|call| read(&call["function"])).collect()
    }
}

/// Models often leave out the namespace of a name such as `files.read`.
fn find<'a>(tools: &'a [Tool], name: &str) -> Option<&'a Tool> {
    let name = full_name(tools.iter().map(|tool| tool.name.as_str()), name)?;
    tools.iter().find(|tool| tool.name == name)
}
