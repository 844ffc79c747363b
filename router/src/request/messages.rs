//! The body of Anthropic's `/v1/messages`.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::ask::{Ask, Prompt, fields};
use super::chat::{Effort, TemplateFields, not_a_function};
use super::content::{Role, Said};
use super::format::{ResponseFormat, only_one};
use super::options::Stop;
use super::unsupported::refuse_unless;
use crate::chat::{Conversation, Ending, Tool, ToolChoice, Tools};
use crate::error::{RequestError, invalid};

/// Claude Code starts its system prompt with this. What follows changes on every call, and would keep
/// every prompt out of the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Deserialize, ToSchema)]
pub struct MessagesFields {
    messages: Vec<Turn>,
    /// A string or a list of text blocks.
    system: Option<Value>,
    stop_sequences: Option<Vec<String>>,
    tools: Option<Vec<MessagesTool>>,
    tool_choice: Option<MessagesToolChoice>,
    #[expect(dead_code)]
    thinking: Option<ThinkingSettings>,
    output_config: Option<OutputConfig>,
    output_format: Option<ResponseFormat>,
}

#[derive(Deserialize, ToSchema)]
struct Turn {
    role: Speaker,
    /// A string or a list of content blocks.
    content: Value,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Speaker {
    System,
    User,
    Assistant,
}

#[derive(Deserialize, ToSchema)]
struct MessagesTool {
    r#type: Option<String>,
    name: String,
    description: Option<String>,
    input_schema: Option<Value>,
    strict: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct MessagesToolChoice {
    r#type: ChoiceType,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum ChoiceType {
    Auto,
    Any,
    Tool,
    None,
}

/// The switch and the budget are read as they are in every API. This checks and documents them.
#[derive(Deserialize, ToSchema)]
#[expect(dead_code)]
struct ThinkingSettings {
    r#type: ThinkingType,
    budget_tokens: Option<u64>,
    /// With `omitted`, a thinking block has only its signature.
    display: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum ThinkingType {
    Enabled,
    Adaptive,
    Disabled,
    BetweenTools,
}

#[derive(Default, Deserialize, ToSchema)]
struct OutputConfig {
    effort: Option<Effort>,
    format: Option<ResponseFormat>,
}

impl Ask {
    pub fn messages(body: &Value) -> Result<Self, RequestError> {
        let own: MessagesFields = fields(body)?;
        refuse_unless(body, "n", &[json!(1)])?;
        refuse_unless(body, "prompt_logprobs", &[])?;
        let last = own.messages.last().ok_or_else(|| invalid("messages", "expected at least one message"))?;
        let ending = if last.role == Speaker::Assistant { Ending::Continue } else { Ending::NewTurn };
        let mut messages = Vec::from_iter(own.system.map(system).transpose()?.flatten());
        for (index, turn) in own.messages.into_iter().enumerate() {
            messages.extend(turn.messages(&format!("messages[{index}].content"))?);
        }
        let config = own.output_config.unwrap_or_default();
        let variables = fields::<TemplateFields>(body)?.variables(config.effort);
        let tools = tools(own.tools.unwrap_or_default(), own.tool_choice)?;

        let mut ask =
            Self::new(vec![Prompt::Chat(Conversation { messages, tools, ending, variables })], body)?;
        ask.options.stop = own.stop_sequences.map(Stop::Many).or(ask.options.stop);
        ask.options.check().map_err(|error| error.renaming("stop", "stop_sequences"))?;
        for (field, format) in [("output_config.format", config.format), ("output_format", own.output_format)]
        {
            ask.format = only_one(ask.format, format.map_or(Ok(None), |format| format.format(field))?)?;
        }
        Ok(ask)
    }
}

fn tools(given: Vec<MessagesTool>, choice: Option<MessagesToolChoice>) -> Result<Tools, RequestError> {
    let (mut shown, mut tools) = (Vec::new(), Vec::new());
    for (index, MessagesTool { r#type: kind, name, description, input_schema, strict }) in
        given.into_iter().enumerate()
    {
        if let Some(kind) = kind.filter(|kind| kind != "custom") {
            return Err(not_a_function(index, &kind));
        }
        tools.push(Tool::function(name, input_schema, strict));
        shown.push(tools[index].shown(description));
    }
    let parallel = choice.as_ref().is_none_or(|choice| choice.disable_parallel_tool_use != Some(true));
    let choice = choice.map_or(ToolChoice::Auto, |choice| match choice.r#type {
        ChoiceType::Auto => ToolChoice::Auto,
        ChoiceType::Any => ToolChoice::Required,
        ChoiceType::Tool => ToolChoice::Named(choice.name.unwrap_or_default()),
        ChoiceType::None => ToolChoice::None,
    });
    Tools::new(shown, tools, choice, parallel)
}

fn system(content: Value) -> Result<Option<Value>, RequestError> {
    let mut said = Said::default();
    said.read(&content, Role::System, "system")?;
    for text in said.texts.iter_mut().filter(|text| text.starts_with(BILLING_HEADER)) {
        *text = text.split_once('\n').map_or("", |(_, rest)| rest).trim_start_matches('\n').into();
    }
    said.texts.retain(|text| !text.is_empty());
    Ok((!said.texts.is_empty()).then(|| json!({"role": "system", "content": said.texts.join("\n")})))
}

impl Turn {
    fn messages(self, field: &str) -> Result<Vec<Value>, RequestError> {
        let (role, name) = match self.role {
            Speaker::System => (Role::System, "system"),
            Speaker::User => (Role::User, "user"),
            Speaker::Assistant => (Role::Assistant, "assistant"),
        };
        let mut said = Said::default();
        said.read(&self.content, role, field)?;
        Ok(said.into_messages(json!({"role": name})))
    }
}
