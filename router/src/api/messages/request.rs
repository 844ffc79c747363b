//! Reads the request body of Anthropic's `/v1/messages`.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::api::input::content::{MessageContent, Role};
use crate::api::input::fields::{fields, read_shared_fields};
use crate::api::input::format::{ResponseFormat, only_one};
use crate::api::input::template::{Effort, TemplateFields};
use crate::api::input::tool_choice::not_a_function;
use crate::api::input::unsupported::refuse_unless;
use crate::chat::{Conversation, Ending, Tool, ToolChoice, Tools};
use crate::error::{RequestError, invalid};
use crate::request::{ApiRequest, Prompt, Stop};

/// Claude Code starts its system prompt with this header. The rest of the line changes on every call, and would keep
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

/// Whether the model thinks before it answers, and for how many tokens.
#[derive(Deserialize, ToSchema)]
#[expect(dead_code, reason = "the shared fields read these values, and this type checks and documents them")]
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

pub fn read_request(body: &Value) -> Result<ApiRequest, RequestError> {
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

    let mut request =
        read_shared_fields(vec![Prompt::Chat(Conversation { messages, tools, ending, variables })], body)?;
    request.options.stop = own.stop_sequences.map(Stop::Many).or(request.options.stop);
    request.options.check().map_err(|error| error.renaming("stop", "stop_sequences"))?;
    for (field, format) in [("output_config.format", config.format), ("output_format", own.output_format)] {
        request.format = only_one(request.format, ResponseFormat::read(format, field)?)?;
    }
    Ok(request)
}

fn tools(given: Vec<MessagesTool>, choice: Option<MessagesToolChoice>) -> Result<Tools, RequestError> {
    let mut shown = Vec::new();
    let mut tools = Vec::new();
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
    let mut parts = MessageContent::default();
    parts.read(&content, Role::System, "system")?;
    for text in parts.texts.iter_mut().filter(|text| text.starts_with(BILLING_HEADER)) {
        *text = text.split_once('\n').map_or("", |(_, rest)| rest).trim_start_matches('\n').into();
    }
    parts.texts.retain(|text| !text.is_empty());
    Ok((!parts.texts.is_empty()).then(|| json!({"role": "system", "content": parts.texts.join("\n")})))
}

impl Turn {
    fn messages(self, field: &str) -> Result<Vec<Value>, RequestError> {
        let (role, name) = match self.role {
            Speaker::System => (Role::System, "system"),
            Speaker::User => (Role::User, "user"),
            Speaker::Assistant => (Role::Assistant, "assistant"),
        };
        let mut parts = MessageContent::default();
        parts.read(&self.content, role, field)?;
        Ok(parts.into_messages(json!({"role": name})))
    }
}
