//! The body of `/v1/chat/completions`, and the parts of it that the other chat APIs share.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::ask::{Ask, Prompt, alternatives, fields};
use super::content::{Role, Said, has_failed, result, thinking_text};
use super::responses::{is_hosted_by_default, qualified};
use super::unsupported::refuse_unless;
use crate::chat::{Conversation, Ending, Tool, ToolChoice, Tools};
use crate::error::{RequestError, brief, invalid};

/// Clients keep a message's earlier thinking under one of these keys.
const THINKING_FIELDS: [&str; 6] =
    ["reasoning", "reasoning_content", "reasoning_text", "thinking", "thinking_blocks", "reasoning_details"];

#[derive(Deserialize, ToSchema)]
pub struct ConversationFields {
    messages: Vec<Message>,
    tools: Option<Vec<ChatTool>>,
    tool_choice: Option<OpenAiToolChoice>,
    parallel_tool_calls: Option<bool>,
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
    verbosity: Option<Verbosity>,
    max_tool_calls: Option<usize>,
}

/// Keys that the server does not read reach the template as they are.
#[derive(Deserialize, ToSchema)]
struct Message {
    role: Role,
    /// A string or a list of parts. A tool's result may be any JSON.
    #[serde(default)]
    content: Value,
    refusal: Option<String>,
    tool_calls: Option<Vec<PastCall>>,
    /// The one call of a message in OpenAI's older API.
    function_call: Option<PastFunction>,
}

#[derive(Deserialize, ToSchema)]
struct PastCall {
    function: Option<PastFunction>,
    custom: Option<PastCustom>,
}

#[derive(Deserialize, ToSchema)]
struct PastFunction {
    name: String,
    /// JSON text, or the object itself.
    #[serde(default)]
    arguments: Value,
}

#[derive(Deserialize, ToSchema)]
struct PastCustom {
    name: String,
    input: String,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Verbosity {
    Low,
    Medium,
    High,
}

#[derive(Deserialize, ToSchema)]
pub struct ChatFields {
    logprobs: Option<bool>,
    top_logprobs: Option<u32>,
}

#[derive(Deserialize, ToSchema)]
pub struct TemplateFields {
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
    reasoning_effort: Option<Effort>,
    enable_thinking: Option<bool>,
    /// DeepSeek's API has the switch here, and OpenRouter's the effort in the next.
    #[schema(ignore)]
    thinking: Option<Value>,
    #[schema(ignore)]
    reasoning: Option<Value>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    XHigh,
    Max,
}

#[derive(Deserialize, ToSchema)]
struct ChatTool {
    r#type: Option<String>,
    function: Option<Function>,
}

#[derive(Deserialize, ToSchema)]
struct Function {
    name: String,
    /// A JSON schema.
    parameters: Option<Value>,
    strict: Option<bool>,
}

/// Chat nests what `/v1/responses` has beside `type`. Both take both.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected auto, none, required, a function by its name, or allowed_tools")]
pub enum OpenAiToolChoice {
    Mode(ToolMode),
    Named(Chosen),
    Nested { allowed_tools: Allowed },
    Allowed(Allowed),
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ToolMode {
    Auto,
    None,
    Required,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
pub enum Chosen {
    Nested { function: Name },
    Flat(Name),
}

#[derive(Deserialize, ToSchema)]
pub struct Name {
    name: String,
    namespace: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
pub enum Listed {
    Function(Chosen),
    Hosted { r#type: String },
}

#[derive(Deserialize, ToSchema)]
pub struct Allowed {
    mode: ToolMode,
    tools: Vec<Listed>,
}

impl OpenAiToolChoice {
    pub fn read(choice: Option<Self>) -> ToolChoice {
        let name = |(Chosen::Nested { function } | Chosen::Flat(function))| {
            qualified(function.namespace.as_deref(), &function.name)
        };
        let listed = |tool| match tool {
            Listed::Function(chosen) => Some(name(chosen)),
            Listed::Hosted { r#type } => Some(r#type).filter(|kind| !is_hosted_by_default(kind)),
        };
        match choice {
            None | Some(Self::Mode(ToolMode::Auto)) => ToolChoice::Auto,
            Some(Self::Mode(ToolMode::None)) => ToolChoice::None,
            Some(Self::Mode(ToolMode::Required)) => ToolChoice::Required,
            Some(Self::Named(chosen)) => ToolChoice::Named(name(chosen)),
            Some(Self::Nested { allowed_tools: allowed } | Self::Allowed(allowed)) => {
                let names =
                    allowed.tools.into_iter().filter_map(listed).filter(|_| allowed.mode != ToolMode::None);
                ToolChoice::Among { names: names.collect(), required: allowed.mode == ToolMode::Required }
            }
        }
    }
}

impl TemplateFields {
    /// `effort` is what an API has said in its own words. The more direct a switch, the more it counts.
    pub fn variables(self, effort: Option<Effort>) -> Map<String, Value> {
        let mut variables = self.chat_template_kwargs.unwrap_or_default();
        variables.retain(|key, value| key != "enable_thinking" || !value.is_null());
        let (switch, reasoning) = (self.thinking.unwrap_or_default(), self.reasoning.unwrap_or_default());
        let by_type = switch["type"].as_str().map(|kind| !["disabled", "between_tools"].contains(&kind));
        let thinking = by_type.or(switch.as_bool()).or(reasoning["enabled"].as_bool());
        let effort = effort.or(self.reasoning_effort).or(Effort::deserialize(&reasoning["effort"]).ok());
        // DeepSeek's name for the switch.
        let alias = variables.get("thinking").and_then(Value::as_bool);
        let switches = [alias, self.enable_thinking, thinking, effort.map(|effort| effort != Effort::None)];
        if let Some(on) = switches.into_iter().flatten().next() {
            variables.entry("enable_thinking").or_insert(on.into());
        }
        if let Some(effort) = effort {
            variables.entry("reasoning_effort").or_insert(json!(effort));
        }
        variables
    }
}

/// The error for a tool that the server would have to run itself.
pub fn not_a_function(index: usize, kind: &str) -> RequestError {
    invalid(format!("tools[{index}]"), format!("only functions are supported, not {:?}", brief(kind)))
}

pub fn conversation(body: &Value) -> Result<Conversation, RequestError> {
    let own: ConversationFields = fields(body)?;
    ["function_call", "chat_template"].into_iter().try_for_each(|field| refuse_unless(body, field, &[]))?;
    ["functions", "documents"].into_iter().try_for_each(|field| refuse_unless(body, field, &[json!([])]))?;
    let mut messages = Vec::new();
    for (index, message) in own.messages.into_iter().enumerate() {
        messages.extend(message.normalise(&format!("messages[{index}]"), &body["messages"][index])?);
    }
    let last = messages.last().ok_or_else(|| invalid("messages", "expected at least one message"))?;
    let ending = match (own.continue_final_message, own.add_generation_prompt) {
        (Some(true), Some(true)) => Err("it cannot go with add_generation_prompt"),
        (Some(true), _) if last["role"] != "assistant" => Err("the last message is not the assistant's"),
        (Some(true), _) => Ok(Ending::Continue),
        (_, Some(false)) => Ok(Ending::Closed),
        _ => Ok(Ending::NewTurn),
    };
    let ending = ending.map_err(|problem| invalid("continue_final_message", problem))?;

    let tools = own.tools.into_iter().flatten().enumerate().map(|(index, tool)| match tool {
        ChatTool { r#type: Some(kind), .. } if kind != "function" => Err(not_a_function(index, &kind)),
        ChatTool { function: None, .. } => Err(invalid(format!("tools[{index}].function"), "it is required")),
        ChatTool { function: Some(Function { name, parameters, strict }), .. } => {
            Ok(Tool::function(name, parameters, strict))
        }
    });
    let tools = Tools::new(
        body["tools"].as_array().cloned().unwrap_or_default(),
        tools.collect::<Result<_, _>>()?,
        OpenAiToolChoice::read(own.tool_choice),
        own.parallel_tool_calls != Some(false),
    )?
    .at_most(own.max_tool_calls)?;
    let variables = fields::<TemplateFields>(body)?.variables(None);
    Ok(Verbosity::ask_for(own.verbosity, Conversation { messages, tools, ending, variables }))
}

impl Verbosity {
    /// No template has a variable for it, so the model is told in words.
    pub fn ask_for(verbosity: Option<Self>, mut conversation: Conversation) -> Conversation {
        match verbosity {
            Some(Self::Low) => conversation.instruct("Keep your answer brief."),
            Some(Self::High) => conversation.instruct("Give a thorough and detailed answer."),
            Some(Self::Medium) | None => {}
        }
        conversation
    }
}

impl Message {
    /// `sent` is the same message as JSON. Its keys keep their order.
    fn normalise(self, field: &str, sent: &Value) -> Result<Vec<Value>, RequestError> {
        let mut message = sent.as_object().cloned().ok_or_else(|| invalid(field, "expected an object"))?;
        // SDKs send back their own reply objects with every unset key null. Templates test for presence.
        message.retain(|key, value| match key.as_str() {
            "content" => true,
            "function_call" => false,
            "tool_calls" => value.as_array().is_some_and(|calls| !calls.is_empty()),
            _ => !value.is_null(),
        });
        if self.role == Role::Tool {
            message.insert("role".into(), "tool".into());
            message.insert(
                "content".into(),
                result(&Value::Null, &self.content, has_failed(sent))["content"].take(),
            );
            return Ok(vec![message.into()]);
        }

        let mut said = Said::default();
        said.read(&self.content, self.role, &format!("{field}.content"))?;
        said.texts
            .extend(self.refusal.filter(|refusal| !refusal.is_empty() && !said.texts.contains(refusal)));
        let mut thoughts = THINKING_FIELDS.iter().map(|&key| thinking_text(&sent[key]));
        if let Some(thinking) = thoughts.find(|text| !text.is_empty()) {
            said.reasoning = vec![thinking];
        } else if sent["reasoning"].is_string() || sent["reasoning_content"].is_string() {
            message.extend(["reasoning", "reasoning_content"].map(|key| (key.into(), "".into())));
        }

        let in_content = std::mem::take(&mut said.calls);
        for (index, call) in self.tool_calls.into_iter().flatten().enumerate() {
            let (sent, field) = (&sent["tool_calls"][index], format!("{field}.tool_calls[{index}]"));
            match call {
                PastCall { function: Some(PastFunction { name, arguments }), .. }
                    if sent["function"].is_object() =>
                {
                    let mut call = sent.clone();
                    (call["function"]["name"], call["function"]["arguments"]) =
                        (name.into(), Conversation::arguments(arguments));
                    said.calls.push(call);
                }
                PastCall { custom: Some(PastCustom { name, input }), .. } => {
                    said.call(&sent["id"], &name, json!({Tool::INPUT: input}))
                }
                _ => return Err(invalid(field + ".function", "it is required")),
            }
        }
        // LangChain lists a call both among the parts and in `tool_calls`.
        let listed: HashSet<_> = said.calls.iter().map(|call| call["id"].to_string()).collect();
        said.calls.extend(in_content.into_iter().filter(|call| !listed.contains(&call["id"].to_string())));
        if let Some(PastFunction { name, arguments }) = self.function_call.filter(|_| said.calls.is_empty()) {
            said.call(&"call00000".into(), &name, arguments);
        }
        Ok(said.into_messages(message.into()))
    }
}

impl Ask {
    pub fn chat(body: &Value) -> Result<Self, RequestError> {
        let own: ChatFields = fields(body)?;
        refuse_unless(body, "modalities", &[json!(["text"])])?;
        refuse_unless(body, "echo", &[json!(false)])?;
        refuse_unless(body, "audio", &[])?;
        let top_logprobs = alternatives("top_logprobs", own.top_logprobs.unwrap_or(0))?;
        if top_logprobs > 0 && own.logprobs != Some(true) {
            return Err(invalid("top_logprobs", "it needs `logprobs` to be true"));
        }
        let ask = Self::new(vec![Prompt::Chat(conversation(body)?)], body)?;
        if ask.options.max_tokens == Some(0) {
            let field =
                if body["max_completion_tokens"].is_null() { "max_tokens" } else { "max_completion_tokens" };
            return Err(invalid(field, "expected at least 1"));
        }
        Ok(Self { top_logprobs: (own.logprobs == Some(true)).then_some(top_logprobs), ..ask })
    }
}
