//! How one checkpoint is prompted, and how it marks its thinking and its tool calls.

use serde_json::Value;

use super::conversation::{Conversation, Ending};
use super::deepseek;
use super::template::ChatTemplate;
use crate::error::{RequestError, invalid};

/// The operator's overrides of what the checkpoint suggests.
#[derive(Default)]
pub struct ChatSettings {
    /// The source of a Jinja template.
    pub template: Option<String>,
    /// Treat it as DeepSeek V4, and pass over any template that it has.
    pub is_deepseek: bool,
    pub calls: Option<CallSyntax>,
    /// Look for thinking, and whether newlines pad it.
    pub padded_thinking: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallSyntax {
    /// A JSON object in `<tool_call>` tags, as Qwen writes it.
    Hermes,
    /// DeepSeek V4's tags, one for each argument.
    Dsml,
}

impl CallSyntax {
    pub fn opening(self) -> &'static str {
        match self {
            Self::Hermes => "<tool_call>",
            Self::Dsml => "<｜DSML｜tool_calls>",
        }
    }
}

pub enum Prompter {
    Template(Box<ChatTemplate>),
    DeepSeek,
    /// For this reason. Completions still work.
    Missing(String),
}

impl Prompter {
    /// For a checkpoint that has no tokenizer config to name it.
    pub const DEEPSEEK_END: &str = deepseek::END;
}

pub struct Dialect {
    pub prompter: Prompter,
    pub calls: CallSyntax,
    pub thinks: bool,
    /// Whether newlines around the thinking belong to its markup.
    pub padded: bool,
}

/// Where the prompt leaves the model's thinking.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Thinking {
    /// The output is all answer.
    #[default]
    Never,
    /// The prompt has closed it. Some models open it again all the same.
    Off,
    /// The output may start with `<think>`.
    Optional,
    /// The output starts inside it.
    Begun,
}

/// What the output of one request can hold. Its grammar and its parser both follow this.
#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    pub thinking: Thinking,
    pub padded: bool,
    /// Absent when no tool may be called.
    pub calls: Option<CallSyntax>,
    pub one_call: bool,
    /// The answer has a format of its own, inside which markup means nothing.
    pub formatted: bool,
}

impl Dialect {
    /// `schema` is the one that the answer must match. Only DeepSeek has a place for it in the prompt.
    pub fn render(
        &self,
        conversation: &Conversation,
        schema: Option<&Value>,
    ) -> Result<String, RequestError> {
        let ends_with_calls = conversation.messages.last().is_some_and(|last| last["tool_calls"].is_array());
        if conversation.ending == Ending::Continue && ends_with_calls {
            return Err(invalid("messages", "the last one has tool calls, so it cannot be continued"));
        }
        match &self.prompter {
            Prompter::Template(template) => template.render(conversation),
            Prompter::DeepSeek => Ok(deepseek::render(conversation, schema)),
            Prompter::Missing(reason) => Err(invalid("messages", reason)),
        }
    }

    pub fn layout(&self, conversation: &Conversation, prompt: &str, formatted: bool) -> Layout {
        let said = conversation.messages.last().and_then(|last| last["content"].as_str()).unwrap_or_default();
        let thinking = match (conversation.ending, prompt.trim_end()) {
            _ if !self.thinks => Thinking::Never,
            (Ending::Continue, _) if said.rfind("<think>") > said.rfind("</think>") => Thinking::Begun,
            (Ending::Continue, _) => Thinking::Never,
            (_, prompt) if prompt.ends_with("<think>") => Thinking::Begun,
            (_, prompt) if prompt.ends_with("</think>") => Thinking::Off,
            _ => Thinking::Optional,
        };
        let tools = &conversation.tools;
        let calls = (!tools.callable.is_empty()).then_some(self.calls);
        Layout { thinking, padded: self.padded, calls, one_call: !tools.parallel, formatted }
    }
}
