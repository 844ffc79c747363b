//! What the output of one request can hold: thinking, tool calls, and an answer in a given format.

use std::sync::Arc;

use super::tool_parsers::CallSyntax;
use super::tools::Tool;

pub const THINKING_TOKENS: [&str; 2] = ["<think>", "</think>"];

/// Where the prompt leaves the model's thinking.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Thinking {
    /// The output is all answer.
    #[default]
    Never,
    /// The prompt has closed the thinking. Some models open it again all the same.
    Off,
    /// The output may start with `<think>`.
    Optional,
    /// The output starts inside the thinking.
    Begun,
}

/// What the output of one request can hold. The request's grammar and its parser both follow this layout.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub thinking: Thinking,
    /// Whether newlines around the thinking belong to its markup.
    pub padded: bool,
    /// Whether the server may close the thinking for the model.
    pub has_thinking_budget: bool,
    /// The syntax of tool calls, unless no tool may be called.
    pub calls: Option<&'static CallSyntax>,
    pub tools: Arc<[Tool]>,
    pub max_calls: Option<usize>,
    /// Whether the answer has a format of its own, inside which markup means nothing.
    pub formatted: bool,
}

impl Layout {
    /// Returns whether the parser must see this token, even if the tokenizer calls it special.
    pub fn is_markup(&self, token: &str) -> bool {
        THINKING_TOKENS.contains(&token) || self.calls.is_some_and(|syntax| syntax.tokens.contains(&token))
    }
}
