//! The body of Anthropic's `/v1/messages`.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::ask::{Ask, Prompt, fields, refuse_unless};
use super::chat::{AssistantTurn, Effort, TemplateFields, not_a_function};
use super::format::{ResponseFormat, only_one};
use super::options::Stop;
use crate::chat::{Content, Conversation, Ending, Role, Tool, ToolChoice, Tools};
use crate::error::{RequestError, invalid};

/// Claude Code starts its system prompt with this. What follows changes on every call, and would keep
/// every prompt out of the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Deserialize, ToSchema)]
pub struct MessagesFields {
    messages: Vec<Turn>,
    system: Option<Blocks>,
    stop_sequences: Option<Vec<String>>,
    tools: Option<Vec<MessagesTool>>,
    tool_choice: Option<MessagesToolChoice>,
    thinking: Option<ThinkingSettings>,
    output_config: Option<OutputConfig>,
    output_format: Option<ResponseFormat>,
}

#[derive(Deserialize, ToSchema)]
struct Turn {
    role: Speaker,
    content: Blocks,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Speaker {
    System,
    User,
    Assistant,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of content blocks")]
enum Blocks {
    Text(String),
    List(Vec<InputBlock>),
}

/// Text, thinking, a tool's use or a tool's result.
#[derive(Default, Deserialize, ToSchema)]
struct InputBlock {
    r#type: String,
    text: Option<String>,
    thinking: Option<String>,
    id: Option<String>,
    name: Option<String>,
    input: Option<Value>,
    tool_use_id: Option<String>,
    content: Option<Content>,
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

#[derive(Deserialize, ToSchema)]
struct ThinkingSettings {
    r#type: ThinkingType,
}

#[derive(PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum ThinkingType {
    Enabled,
    Adaptive,
    Disabled,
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
        refuse_unless(body, "mcp_servers", &[json!([])])?;
        let last = own.messages.last().ok_or_else(|| invalid("messages", "expected at least one message"))?;
        let ending = if last.role == Speaker::Assistant { Ending::Continue } else { Ending::NewTurn };
        let mut messages = Vec::from_iter(own.system.map(system).transpose()?.flatten());
        for (index, turn) in own.messages.into_iter().enumerate() {
            messages.extend(turn.messages(&format!("messages[{index}].content"))?);
        }
        let config = own.output_config.unwrap_or_default();
        let thinking = own.thinking.map(|thinking| thinking.r#type != ThinkingType::Disabled);
        let variables = fields::<TemplateFields>(body)?.variables(thinking, config.effort);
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
        tools.push(Tool { name, parameters: input_schema.unwrap_or_default(), strict: strict == Some(true) });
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

fn system(blocks: Blocks) -> Result<Option<Value>, RequestError> {
    let mut texts = Vec::new();
    for (index, block) in blocks.list().into_iter().enumerate() {
        let text = block.text(format!("system[{index}]"))?;
        let after_header =
            || text.split_once('\n').map_or("", |(_, rest)| rest).trim_start_matches('\n').into();
        texts.push(if text.starts_with(BILLING_HEADER) { after_header() } else { text });
    }
    texts.retain(|text| !text.is_empty());
    Ok((!texts.is_empty()).then(|| json!({"role": "system", "content": texts.join("\n")})))
}

impl Blocks {
    fn list(self) -> Vec<InputBlock> {
        match self {
            Self::Text(text) => {
                vec![InputBlock { r#type: "text".into(), text: Some(text), ..InputBlock::default() }]
            }
            Self::List(blocks) => blocks,
        }
    }
}

impl InputBlock {
    fn text(self, field: String) -> Result<String, RequestError> {
        match self.r#type.as_str() {
            "text" => self.text.ok_or_else(|| invalid(field, "expected `text`")),
            kind @ ("tool_use" | "tool_result" | "thinking") => {
                Err(invalid(field, format!("this role cannot have {kind}")))
            }
            kind => Err(Content::not_text(field, kind)),
        }
    }
}

impl Turn {
    /// A tool's result is a message of its own, and comes before the user's words.
    fn messages(self, field: &str) -> Result<Vec<Value>, RequestError> {
        let (mut said, mut messages) = (AssistantTurn::default(), Vec::new());
        for (index, block) in self.content.list().into_iter().enumerate() {
            let field = format!("{field}[{index}]");
            match (self.role, block.r#type.as_str()) {
                (Speaker::Assistant, "thinking" | "redacted_thinking") => {
                    said.reasoning.extend(block.thinking)
                }
                (Speaker::Assistant, "tool_use") => said.call(
                    block.id,
                    block.name.ok_or_else(|| invalid(field, "expected `name`"))?,
                    block.input,
                ),
                (Speaker::User, "tool_result") => {
                    let content =
                        block.content.map(|content| content.text(&(field + ".content"), Role::Tool));
                    let content = content.transpose()?.unwrap_or_default();
                    messages
                        .push(json!({"role": "tool", "tool_call_id": block.tool_use_id, "content": content}));
                }
                _ => said.texts.push(block.text(field)?),
            }
        }
        match self.role {
            Speaker::Assistant => messages.push(said.message()),
            Speaker::User if said.texts.is_empty() && !messages.is_empty() => {}
            Speaker::User => messages.push(json!({"role": "user", "content": said.texts.join("\n")})),
            Speaker::System => messages.push(json!({"role": "system", "content": said.texts.join("\n")})),
        }
        Ok(messages)
    }
}
