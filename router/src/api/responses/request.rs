//! Reads the request body of `/v1/responses`.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::items::History;
use super::tools::{OfferedTools, ResponsesTool};
use crate::api::input::fields::{fields, read_shared_fields};
use crate::api::input::format::{ResponseFormat, only_one};
use crate::api::input::template::{Effort, TemplateFields, Verbosity};
use crate::api::input::tool_choice::OpenAiToolChoice;
use crate::api::input::unsupported::refuse_unless;
use crate::chat::{Conversation, Ending, Tools};
use crate::error::{RequestError, invalid};
use crate::request::{ApiRequest, Prompt};

/// The fields that say what the conversation is.
#[derive(Deserialize, ToSchema)]
pub struct InputFields {
    input: Option<Input>,
    pub previous_response_id: Option<String>,
    /// Whether later requests can refer to this response. The default is true.
    pub store: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of items")]
enum Input {
    Text(String),
    /// Messages, calls, their outputs, reasoning, and references to stored items.
    #[schema(value_type = Vec<Object>)]
    Items(Vec<Value>),
}

#[derive(Deserialize, ToSchema)]
pub struct ResponsesFields {
    instructions: Option<String>,
    max_output_tokens: Option<u64>,
    tools: Option<Vec<ResponsesTool>>,
    tool_choice: Option<OpenAiToolChoice>,
    parallel_tool_calls: Option<bool>,
    max_tool_calls: Option<usize>,
    reasoning: Option<ReasoningSettings>,
    text: Option<TextConfig>,
}

#[derive(Deserialize, ToSchema)]
struct ReasoningSettings {
    effort: Option<Effort>,
}

#[derive(Default, Deserialize, ToSchema)]
#[schema(as = TextSettings)]
struct TextConfig {
    format: Option<ResponseFormat>,
    verbosity: Option<Verbosity>,
}

impl InputFields {
    pub fn take_items(&mut self) -> Result<Vec<Value>, RequestError> {
        match self.input.take() {
            Some(Input::Text(text)) => Ok(vec![json!({"role": "user", "content": text})]),
            Some(Input::Items(items)) if !items.is_empty() => Ok(items),
            _ if self.previous_response_id.is_some() => Ok(Vec::new()),
            Some(_) => Err(invalid("input", "expected at least one item")),
            None => Err(invalid("input", "it is required")),
        }
    }
}

/// Returns the request and the tools that it offers. `earlier` are the items of the previous response's conversation,
/// and `input` those of this request, with stored items in place of the references to them.
pub fn read_request(
    body: &Value,
    earlier: &[Value],
    input: &[Value],
) -> Result<(ApiRequest, OfferedTools), RequestError> {
    for field in ["conversation", "prompt", "prompt_logprobs"] {
        refuse_unless(body, field, &[])?;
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

    let mut offered = OfferedTools::default();
    offered.add(own.tools.unwrap_or_default(), "tools")?;
    let mut history = History::new(own.instructions);
    let earlier = earlier.iter().map(|item| (item, "previous_response_id".to_owned()));
    for (item, field) in
        earlier.chain(input.iter().enumerate().map(|(index, item)| (item, format!("input[{index}]"))))
    {
        history.add(item, &field)?;
        offered.add_from_item(item, &field)?;
    }
    let (shown, tools) = offered.take_tools();
    let choice = OpenAiToolChoice::read(own.tool_choice);
    let mut conversation = Conversation {
        messages: history.into_messages(),
        tools: Tools::new(shown, tools, choice, own.parallel_tool_calls != Some(false))?
            .at_most(own.max_tool_calls)?,
        ending: Ending::NewTurn,
        variables: fields::<TemplateFields>(body)?
            .variables(own.reasoning.and_then(|reasoning| reasoning.effort)),
    };
    if !conversation.tools.shown.is_empty() && !offered.descriptions.is_empty() {
        conversation.instruct(&offered.descriptions.join("\n\n"));
    }

    let text = own.text.unwrap_or_default();
    let mut request =
        read_shared_fields(vec![Prompt::Chat(Verbosity::ask_for(text.verbosity, conversation))], body)?;
    request.options.max_tokens = own.max_output_tokens.or(request.options.max_tokens);
    if request.options.max_tokens == Some(0) {
        return Err(invalid("max_output_tokens", "expected at least 1"));
    }
    request.options.check()?;
    let format = ResponseFormat::read(text.format, "text.format")?;
    Ok((ApiRequest { format: only_one(format, request.format)?, ..request }, offered))
}
