//! The body of `/v1/responses`. Nothing is stored, so the whole conversation is in `input`.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::ask::{Ask, Prompt, fields, refuse_unless};
use super::chat::{AssistantTurn, Effort, OpenAiToolChoice, TemplateFields};
use super::format::{ResponseFormat, only_one};
use crate::chat::{Content, Conversation, Ending, Role, Tool, Tools};
use crate::error::{RequestError, brief, invalid};

const KINDS: [&str; 4] = ["message", "function_call", "function_call_output", "reasoning"];

#[derive(Deserialize, ToSchema)]
pub struct ResponsesFields {
    input: Input,
    instructions: Option<String>,
    max_output_tokens: Option<u64>,
    tools: Option<Vec<ResponsesTool>>,
    tool_choice: Option<OpenAiToolChoice>,
    parallel_tool_calls: Option<bool>,
    reasoning: Option<ReasoningSettings>,
    text: Option<TextSettings>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of items")]
enum Input {
    Text(String),
    /// Each is read by itself, so that an error can name it.
    #[schema(value_type = Vec<InputItem>)]
    Items(Vec<Value>),
}

/// A message, a function call, a call's output or reasoning.
#[derive(Deserialize, ToSchema)]
struct InputItem {
    r#type: Option<String>,
    role: Option<Role>,
    content: Option<Content>,
    summary: Option<Content>,
    call_id: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    arguments: Option<Value>,
    output: Option<Content>,
}

#[derive(Deserialize, ToSchema)]
struct ResponsesTool {
    r#type: String,
    name: Option<String>,
    description: Option<String>,
    /// A JSON schema.
    parameters: Option<Value>,
    strict: Option<bool>,
    /// Those of a namespace.
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<ResponsesTool>>,
}

impl ResponsesTool {
    /// Agents list hosted tools unasked, so any that is not a function is passed over and not refused.
    fn add_to(self, namespace: Option<&str>, shown: &mut Vec<Value>, tools: &mut Vec<Tool>) {
        let name = qualified(namespace, self.name.unwrap_or_default());
        if self.r#type == "namespace" {
            self.tools.into_iter().flatten().for_each(|tool| tool.add_to(Some(&name), shown, tools));
        } else if self.r#type == "function" {
            let tool = Tool {
                name,
                parameters: self.parameters.unwrap_or_default(),
                strict: self.strict == Some(true),
            };
            shown.push(tool.shown(self.description));
            tools.push(tool);
        }
    }
}

/// What the model calls a function.
fn qualified(namespace: Option<&str>, name: String) -> String {
    match namespace {
        Some(namespace) => format!("{namespace}.{name}"),
        None => name,
    }
}

/// The namespace among a request's `tools` that the model has named, if any, and the function's own name.
pub fn unqualified(tools: &Value, called: &str) -> (Option<String>, String) {
    let split = |tool: &Value| {
        let namespace = tool["name"].as_str().filter(|_| tool["type"] == "namespace")?;
        Some((Some(namespace.to_owned()), called.strip_prefix(namespace)?.strip_prefix('.')?.to_owned()))
    };
    tools.as_array().into_iter().flatten().find_map(split).unwrap_or((None, called.to_owned()))
}

#[derive(Deserialize, ToSchema)]
struct ReasoningSettings {
    effort: Option<Effort>,
}

#[derive(Deserialize, ToSchema)]
struct TextSettings {
    format: Option<ResponseFormat>,
}

impl Ask {
    pub fn responses(body: &Value) -> Result<Self, RequestError> {
        let stateful = ["previous_response_id", "conversation", "prompt"];
        if let Some(field) = stateful.into_iter().find(|field| !body[field].is_null()) {
            return Err(invalid(field, "this server stores nothing; send the whole conversation in `input`"));
        }
        refuse_unless(body, "background", &[json!(false)])?;
        refuse_unless(body, "top_logprobs", &[json!(0)])?;
        refuse_unless(body, "n", &[json!(1)])?;
        if body["include"]
            .as_array()
            .is_some_and(|extras| extras.contains(&json!("message.output_text.logprobs")))
        {
            return Err(invalid("include", "this route has no log-probabilities; chat completions do"));
        }
        let own: ResponsesFields = fields(body)?;
        if own.max_output_tokens == Some(0) {
            return Err(invalid("max_output_tokens", "expected at least 1"));
        }
        let (mut shown, mut tools) = (Vec::new(), Vec::new());
        own.tools.into_iter().flatten().for_each(|tool| tool.add_to(None, &mut shown, &mut tools));
        let effort = own.reasoning.and_then(|reasoning| reasoning.effort);
        let conversation = Conversation {
            messages: messages(own.instructions, own.input)?,
            tools: Tools::new(
                shown,
                tools,
                OpenAiToolChoice::read(own.tool_choice),
                own.parallel_tool_calls != Some(false),
            )?,
            ending: Ending::NewTurn,
            variables: fields::<TemplateFields>(body)?.variables(None, effort),
        };
        let mut ask = Self::new(vec![Prompt::Chat(conversation)], body)?;
        ask.options.max_tokens = own.max_output_tokens.or(ask.options.max_tokens);
        ask.options.check()?;
        let format =
            own.text.and_then(|text| text.format).map_or(Ok(None), |format| format.format("text.format"))?;
        Ok(Self { format: only_one(format, ask.format)?, ..ask })
    }
}

fn messages(instructions: Option<String>, input: Input) -> Result<Vec<Value>, RequestError> {
    let items = match input {
        Input::Text(text) => vec![json!({"role": "user", "content": text})],
        Input::Items(items) if items.is_empty() => {
            return Err(invalid("input", "expected at least one item"));
        }
        Input::Items(items) => items,
    };
    // Many templates take one system message only, so those at the start are joined.
    let mut system = Vec::from_iter(instructions);
    let (mut messages, mut turn) = (Vec::new(), None::<AssistantTurn>);
    for (index, item) in items.iter().enumerate() {
        let field = |key: &str| format!("input[{index}]{key}");
        if let Some(kind) = item["type"].as_str().filter(|kind| !KINDS.contains(kind)) {
            return Err(invalid(
                field(".type"),
                format!("expected one of {}, not {:?}", KINDS.join(", "), brief(kind)),
            ));
        }
        let item: InputItem = fields(item).map_err(|error| match error {
            RequestError::Invalid { field: key, problem } => invalid(field(&format!(".{key}")), problem),
            _ => invalid(field(""), "expected an object"),
        })?;
        let required = |key| invalid(field(key), "it is required");
        let text = |content: Option<Content>, key, role| {
            content.map(|content| content.text(&field(key), role)).transpose()
        };
        let message = match (item.r#type.as_deref(), item.role) {
            (Some("function_call"), _) => {
                turn.get_or_insert_default().call(
                    item.call_id,
                    qualified(item.namespace.as_deref(), item.name.ok_or_else(|| required(".name"))?),
                    item.arguments,
                );
                continue;
            }
            (Some("reasoning"), _) => {
                let full = text(item.content, ".content", Role::Assistant)?.filter(|full| !full.is_empty());
                turn.get_or_insert_default().reasoning.extend(full.or(text(
                    item.summary,
                    ".summary",
                    Role::Assistant,
                )?));
                continue;
            }
            (Some("function_call_output"), _) => {
                let output = text(item.output, ".output", Role::Tool)?.unwrap_or_default();
                json!({"role": "tool", "tool_call_id": item.call_id, "content": output})
            }
            (_, Some(role @ (Role::System | Role::Developer | Role::User | Role::Assistant))) => {
                let content = text(item.content, ".content", role)?.ok_or_else(|| required(".content"))?;
                match role {
                    Role::User => json!({"role": "user", "content": content}),
                    Role::Assistant => {
                        turn.get_or_insert_default().texts.push(content);
                        continue;
                    }
                    _ if messages.is_empty() && turn.is_none() => {
                        system.push(content);
                        continue;
                    }
                    _ => json!({"role": "system", "content": content}),
                }
            }
            _ => return Err(invalid(field(".role"), "expected system, developer, user or assistant")),
        };
        messages.extend(turn.take().map(AssistantTurn::message).into_iter().chain([message]));
    }
    let system = (!system.is_empty()).then(|| json!({"role": "system", "content": system.join("\n\n")}));
    Ok(system.into_iter().chain(messages).chain(turn.map(AssistantTurn::message)).collect())
}
