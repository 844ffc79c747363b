//! The syntaxes in which models write tool calls. Each is one file, which says how a call is read, how it is
//! written, and what its grammar is. A new one is added to [`SYNTAXES`], and is then found from templates,
//! offered by `--tool-call-parser` and covered by the parser's property tests.

mod call_grammar;
mod dsml;
mod hermes;
mod llama3_json;
mod mistral;
mod pythonic;
mod qwen3_xml;
mod readers;
mod syntax;

pub use self::call_grammar::{CallGrammar, CallStart, ConstrainedTool};
pub use self::dsml::DSML;
pub use self::hermes::HERMES;
pub use self::readers::CallReader;
pub use self::syntax::{CallSyntax, HistoryCall};

/// A syntax comes before another whose openings are among its own.
static SYNTAXES: [&CallSyntax; 6] = [
    &qwen3_xml::QWEN3_XML,
    &HERMES,
    &llama3_json::LLAMA3_JSON,
    &pythonic::PYTHONIC,
    &mistral::MISTRAL,
    &DSML,
];

impl CallSyntax {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        SYNTAXES.into_iter()
    }
}
