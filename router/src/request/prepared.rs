//! A request as the engine takes it.

use std::sync::Arc;

use prost::Message;

use crate::budget::tree_bytes;
use crate::chat::Layout;
use crate::scheduler::Request;

/// This allows for a request's job, parser and channels.
const REQUEST_BYTES: usize = 4 << 10;

/// One choice for one prompt, ready for the engine.
#[derive(Clone)]
pub struct Prepared {
    pub request: Request,
    pub text: TextOptions,
}

impl Prepared {
    /// The memory of the tools and the stop strings, which all requests of a call share.
    pub fn shared_bytes(&self) -> usize {
        let tools = self.text.layout.iter().flat_map(|layout| layout.tools.iter());
        // A custom tool has its grammar once in its parameters and once beside them.
        tools.map(|tool| 2 * tree_bytes(&tool.parameters)).chain(self.text.stop.iter().map(String::len)).sum()
    }

    /// The memory that it takes until it ends, without its answer. The engine copies its tokens and settings.
    pub fn bytes(&self) -> usize {
        let echo = if let Echo::Text { text, offsets } = &self.text.echo {
            text.len() + size_of_val(&offsets[..])
        } else {
            0
        };
        REQUEST_BYTES
            + 3 * (size_of_val(&self.request.prompt[..]) + self.request.sampling.encoded_len())
            + echo
    }
}

/// How tokens become the answer.
#[derive(Clone)]
pub struct TextOptions {
    pub stop: Arc<[String]>,
    pub include_stop: bool,
    pub skip_special: bool,
    pub echo: Echo,
    pub report_prompt_scores: bool,
    /// Absent when all of it is text.
    pub layout: Option<Layout>,
    /// A space at the answer's start is the tokenizer's, and no part of the text.
    pub strip_first_space: bool,
    /// The end of the context comes before the `max_tokens` that was asked for.
    pub ends_with_context: bool,
}

/// What the answer starts with.
#[derive(Clone, Default)]
pub enum Echo {
    #[default]
    Nothing,
    /// The prompt as it was sent, and the character at which each of its tokens starts.
    Text {
        text: String,
        offsets: Vec<usize>,
    },
    Tokens,
}
