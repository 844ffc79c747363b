//! Reads the body of a completion or chat request. Unknown fields are ignored, but a field that
//! other servers act on and this one cannot is refused.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::options::Options;
use crate::chat::Conversation;
use crate::error::{RequestError, invalid};

const MAX_TOP_LOGPROBS: u32 = 20;
const MAX_PROMPTS: usize = 2048;

pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Conversation),
}

/// One API call, whichever API it came through.
pub struct Ask {
    pub prompts: Vec<Prompt>,
    pub options: Options,
    /// Report log-probabilities, with this many alternatives.
    pub top_logprobs: Option<u32>,
    pub echo: bool,
    /// Whether the tokenizer adds its own tokens, such as BOS, to a text.
    pub add_special_tokens: bool,
}

/// Reads the fields of `T` from a request body.
pub fn fields<T: DeserializeOwned>(body: &Value) -> Result<T, RequestError> {
    if !body.is_object() {
        return Err(RequestError::Malformed("expected a JSON object".into()));
    }
    serde_path_to_error::deserialize(body).map_err(|error| {
        // The message quotes the value, which may be megabytes long.
        let mut problem = error.inner().to_string();
        if problem.len() > 200 {
            problem.replace_range(
                problem.floor_char_boundary(80)..problem.ceil_char_boundary(problem.len() - 80),
                "…",
            );
        }
        invalid(error.path().to_string(), problem)
    })
}

#[derive(Deserialize)]
struct SharedFields {
    max_completion_tokens: Option<u64>,
    add_special_tokens: Option<bool>,
}

#[derive(Deserialize)]
struct CompletionFields {
    logprobs: Option<u32>,
    echo: Option<bool>,
}

#[derive(Deserialize)]
struct ChatFields {
    messages: Option<Vec<Map<String, Value>>>,
    tools: Option<Vec<Map<String, Value>>>,
    logprobs: Option<bool>,
    top_logprobs: Option<u32>,
    add_generation_prompt: Option<bool>,
    chat_template_kwargs: Option<Map<String, Value>>,
    reasoning_effort: Option<String>,
    enable_thinking: Option<bool>,
}

impl Ask {
    pub fn text(prompt: String) -> Self {
        let (prompts, options) = (vec![Prompt::Text(prompt)], Options::default());
        Self { prompts, options, top_logprobs: None, echo: false, add_special_tokens: true }
    }

    pub fn completion(body: &Value) -> Result<Self, RequestError> {
        let (own, shared): (CompletionFields, SharedFields) = (fields(body)?, fields(body)?);
        refuse_unless(body, "suffix", &[json!("")])?;
        Ok(Self {
            prompts: prompts(&body["prompt"])?,
            options: options(body, &shared)?,
            top_logprobs: own.logprobs.map(|count| alternatives("logprobs", count)).transpose()?,
            echo: own.echo.unwrap_or(false),
            add_special_tokens: shared.add_special_tokens.unwrap_or(true),
        })
    }

    pub fn chat(body: &Value) -> Result<Self, RequestError> {
        let (own, shared): (ChatFields, SharedFields) = (fields(body)?, fields(body)?);
        refuse_unless(body, "tool_choice", &[json!("auto"), json!("none")])?;
        refuse_unless(body, "modalities", &[json!(["text"])])?;
        refuse_unless(body, "include_reasoning", &[json!(true)])?;
        for field in ["echo", "continue_final_message"] {
            refuse_unless(body, field, &[json!(false)])?;
        }
        for field in ["functions", "audio", "chat_template", "documents"] {
            refuse_unless(body, field, &[])?;
        }
        let options = options(body, &shared)?;
        if options.max_tokens == Some(0) {
            let field =
                if shared.max_completion_tokens.is_some() { "max_completion_tokens" } else { "max_tokens" };
            return Err(invalid(field, "expected at least 1"));
        }
        let top_logprobs = alternatives("top_logprobs", own.top_logprobs.unwrap_or(0))?;
        if top_logprobs > 0 && own.logprobs != Some(true) {
            return Err(invalid("top_logprobs", "it needs `logprobs` to be true"));
        }

        let mut variables = own.chat_template_kwargs.unwrap_or_default();
        if let Some(thinking) =
            own.enable_thinking.or(own.reasoning_effort.as_ref().map(|effort| effort != "none"))
        {
            variables.entry("enable_thinking").or_insert(thinking.into());
        }
        if let Some(effort) = own.reasoning_effort {
            variables.entry("reasoning_effort").or_insert(effort.into());
        }
        let tools = own.tools.filter(|tools| !tools.is_empty() && body["tool_choice"] != "none");
        let conversation = Conversation {
            messages: Conversation::messages(own.messages.unwrap_or_default())?,
            tools: tools.map(|tools| tools.into_iter().map(Value::Object).collect()),
            add_generation_prompt: own.add_generation_prompt.unwrap_or(true),
            variables,
        };
        Ok(Self {
            prompts: vec![Prompt::Chat(conversation)],
            options,
            top_logprobs: (own.logprobs == Some(true)).then_some(top_logprobs),
            echo: false,
            // The template writes them.
            add_special_tokens: shared.add_special_tokens.unwrap_or(false),
        })
    }
}

fn options(body: &Value, shared: &SharedFields) -> Result<Options, RequestError> {
    refuse_unless(body, "n", &[json!(1)])?;
    refuse_unless(body, "best_of", &[json!(1)])?;
    refuse_unless(body, "priority", &[json!(0)])?;
    refuse_unless(body, "use_beam_search", &[json!(false)])?;
    refuse_unless(body, "response_format", &[json!({"type": "text"})])?;
    refuse_unless(body, "bad_words", &[json!([])])?;
    let guides = ["structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"];
    let others = ["allowed_token_ids", "prompt_logprobs", "prompt_embeds", "truncate_prompt_tokens"];
    guides.into_iter().chain(others).try_for_each(|field| refuse_unless(body, field, &[]))?;

    let mut options: Options = fields(body)?;
    options.max_tokens = shared.max_completion_tokens.or(options.max_tokens);
    options.check()?;
    Ok(options)
}

/// Refuses `field` unless it is absent, null or one of `harmless`.
fn refuse_unless(body: &Value, field: &str, harmless: &[Value]) -> Result<(), RequestError> {
    if body[field].is_null() || harmless.contains(&body[field]) {
        return Ok(());
    }
    let values: Vec<_> = harmless.iter().map(Value::to_string).collect();
    Err(match values.is_empty() {
        true => invalid(field, "this server does not support it"),
        false => invalid(field, format!("this server supports only {}", values.join(" or "))),
    })
}

fn alternatives(field: &str, count: u32) -> Result<u32, RequestError> {
    match count {
        0..=MAX_TOP_LOGPROBS => Ok(count),
        _ => Err(invalid(field, format!("expected at most {MAX_TOP_LOGPROBS}, not {count}"))),
    }
}

fn prompts(value: &Value) -> Result<Vec<Prompt>, RequestError> {
    let malformed = || invalid("prompt", "expected a string, a list of token ids, or a list of either");
    let one = |value: &Value| match value {
        Value::String(text) => Ok(Prompt::Text(text.clone())),
        Value::Array(_) => Vec::deserialize(value)
            .map(Prompt::Tokens)
            .map_err(|_| invalid("prompt", "expected token ids, which are whole numbers from 0")),
        _ => Err(malformed()),
    };
    match value.as_array().filter(|items| items.first().is_some_and(|first| !first.is_number())) {
        Some(batch) if batch.len() > MAX_PROMPTS => {
            Err(invalid("prompt", format!("expected at most {MAX_PROMPTS} prompts")))
        }
        Some(batch) => batch.iter().map(one).collect(),
        None => Ok(vec![one(value)?]),
    }
}
