//! What a tool-call syntax must provide.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::call_grammar::{CallGrammar, CallStart};
use super::readers::CallReader;
use crate::chat::tools::Tool;

/// One way in which models write tool calls. `--tool-call-parser` names one.
#[derive(Debug)]
pub struct CallSyntax {
    /// The syntax's names. The first is vLLM's name for its tool parser, and the others are aliases.
    pub names: &'static [&'static str],
    /// The texts with which a call can start.
    pub(in crate::chat) openings: &'static [&'static str],
    /// The tokens of the syntax's markup, which some tokenizers call special.
    pub(in crate::chat) tokens: &'static [&'static str],
    /// Makes a reader for what starts with one of the openings.
    pub(in crate::chat) read: fn(opening: &str, tools: Arc<[Tool]>) -> Box<dyn CallReader>,
    /// Writes calls as the model would have written them.
    pub(in crate::chat) write: fn(&[HistoryCall]) -> String,
    /// Writes the rules for each way in which calls can start.
    pub(in crate::chat) grammar: fn(CallGrammar) -> Result<Vec<CallStart>, String>,
}

/// A call in a conversation's history.
pub struct HistoryCall {
    pub name: String,
    pub arguments: Map<String, Value>,
}

impl HistoryCall {
    /// Reads `calls`, which are in OpenAI's shape. Arguments that are not an object are wrapped in one.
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
