//! The body of `/v1/chat/completions`, and the parts of it that the other chat APIs share.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::ask::{Ask, Prompt, alternatives, fields, refuse_unless};
use crate::chat::{Conversation, Ending, Message, Tool, ToolChoice, Tools};
use crate::error::{RequestError, brief, invalid};

#[derive(Deserialize, ToSchema)]
pub struct ConversationFields {
    messages: Vec<Message>,
    tools: Option<Vec<ChatTool>>,
    tool_choice: Option<OpenAiToolChoice>,
    parallel_tool_calls: Option<bool>,
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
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
}

#[derive(Deserialize, ToSchema)]
pub struct Allowed {
    mode: ToolMode,
    tools: Vec<Chosen>,
}

impl OpenAiToolChoice {
    pub fn read(choice: Option<Self>) -> ToolChoice {
        let name = |(Chosen::Nested { function } | Chosen::Flat(function))| function.name;
        match choice {
            None | Some(Self::Mode(ToolMode::Auto)) => ToolChoice::Auto,
            Some(Self::Mode(ToolMode::None)) => ToolChoice::None,
            Some(Self::Mode(ToolMode::Required)) => ToolChoice::Required,
            Some(Self::Named(chosen)) => ToolChoice::Named(name(chosen)),
            Some(Self::Nested { allowed_tools: allowed } | Self::Allowed(allowed)) => {
                let names = allowed.tools.into_iter().map(name).filter(|_| allowed.mode != ToolMode::None);
                ToolChoice::Among { names: names.collect(), required: allowed.mode == ToolMode::Required }
            }
        }
    }
}

impl TemplateFields {
    /// `thinking` and `effort` are what an API has said in its own words. The more direct a switch, the
    /// more it counts.
    pub fn variables(self, thinking: Option<bool>, effort: Option<Effort>) -> Map<String, Value> {
        let mut variables = self.chat_template_kwargs.unwrap_or_default();
        variables.retain(|key, value| key != "enable_thinking" || !value.is_null());
        let (switch, reasoning) = (self.thinking.unwrap_or_default(), self.reasoning.unwrap_or_default());
        let thinking = thinking.or(switch["type"].as_str().map(|kind| kind != "disabled"));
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
    let messages = own.messages.into_iter().enumerate();
    let messages = messages
        .map(|(index, message)| message.normalise(&format!("messages[{index}]"), &body["messages"][index]));
    let messages: Vec<_> = messages.collect::<Result<_, _>>()?;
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
            Ok(Tool { name, parameters: parameters.unwrap_or_default(), strict: strict == Some(true) })
        }
    });
    let tools = Tools::new(
        body["tools"].as_array().cloned().unwrap_or_default(),
        tools.collect::<Result<_, _>>()?,
        OpenAiToolChoice::read(own.tool_choice),
        own.parallel_tool_calls != Some(false),
    )?;
    Ok(Conversation {
        messages,
        tools,
        ending,
        variables: fields::<TemplateFields>(body)?.variables(None, None),
    })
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
        Ok(Self { top_logprobs: (own.logprobs == Some(true)).then_some(top_logprobs), ..ask })
    }
}

/// An assistant message, put together from an API's separate blocks or items.
#[derive(Default)]
pub struct AssistantTurn {
    pub reasoning: Vec<String>,
    pub texts: Vec<String>,
    calls: Vec<Value>,
}

impl AssistantTurn {
    pub fn call(&mut self, id: Option<String>, name: String, arguments: Option<Value>) {
        let function =
            json!({"name": name, "arguments": Conversation::arguments(arguments.unwrap_or_default())});
        self.calls.push(json!({"id": id, "type": "function", "function": function}));
    }

    pub fn message(self) -> Value {
        let mut message = json!({"role": "assistant", "content": self.texts.join("\n")});
        if let Some(reasoning) = Some(self.reasoning.join("\n")).filter(|reasoning| !reasoning.is_empty()) {
            message["reasoning"] = reasoning.clone().into();
            message["reasoning_content"] = reasoning.into();
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = self.calls.into();
        }
        message
    }
}
