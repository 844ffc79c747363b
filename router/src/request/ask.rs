//! The one form that every API's request is translated to. Unknown fields are ignored, but a field that
//! other servers act on and this one cannot is refused.

use pypto_common::files::from_object;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::format::FormatFields;
use super::options::Options;
use super::unsupported::{refuse_unless, refuse_unsupported};
use crate::budget::Account;
use crate::chat::Conversation;
use crate::error::{RequestError, brief, invalid};
use crate::structure::Format;

const MAX_TOP_LOGPROBS: u32 = 20;

pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Conversation),
}

/// One API call, whichever API it came through.
pub struct Ask {
    /// It may name an adapter.
    pub model: String,
    /// SGLang names an adapter here.
    pub lora_path: Option<String>,
    pub prompts: Vec<Prompt>,
    pub options: Options,
    pub format: Option<Format>,
    /// Report log-probabilities, with this many alternatives.
    pub top_logprobs: Option<u32>,
    /// The same, for the prompt's tokens.
    pub prompt_logprobs: Option<u32>,
    pub echo: bool,
    /// Whether the tokenizer adds its own tokens, such as BOS, to a text.
    pub add_special_tokens: bool,
    /// Whether the answer to a conversation is split into thinking, text and calls.
    pub parse: bool,
    /// The memory that the request takes is charged to this.
    pub account: Account,
}

/// Reads the fields of `T` from a request body.
pub fn fields<T: DeserializeOwned>(body: &Value) -> Result<T, RequestError> {
    let object = body.as_object().ok_or_else(|| RequestError::Malformed("expected a JSON object".into()))?;
    from_object(object).map_err(|error| {
        let (path, problem) = (error.path().to_string(), error.inner().to_string());
        match problem.strip_prefix("missing field ").map(|name| name.trim_matches('`')) {
            Some(name) => invalid(format!("{path}.{name}").trim_start_matches('.'), "it is required"),
            None => invalid(brief(&path), brief(&problem)),
        }
    })
}

#[derive(Deserialize, ToSchema)]
pub struct SharedFields {
    max_completion_tokens: Option<u64>,
    add_special_tokens: Option<bool>,
    /// The name of a loaded adapter.
    lora_path: Option<String>,
    /// SGLang's name for `include_stop_str_in_output`.
    no_stop_trim: Option<bool>,
    /// SGLang's name for `cache_salt`.
    extra_key: Option<String>,
    prompt_logprobs: Option<u32>,
}

impl Ask {
    pub fn text(prompt: String) -> Self {
        Self::plain(vec![Prompt::Text(prompt)], Options::default())
    }

    fn plain(prompts: Vec<Prompt>, options: Options) -> Self {
        // A template writes its own.
        let add_special_tokens = !matches!(prompts[..], [Prompt::Chat(_)]);
        Self {
            model: String::new(),
            lora_path: None,
            prompts,
            options,
            format: None,
            top_logprobs: None,
            prompt_logprobs: None,
            echo: false,
            add_special_tokens,
            parse: true,
            account: Account::default(),
        }
    }

    /// With the fields that all APIs share.
    pub(super) fn new(prompts: Vec<Prompt>, body: &Value) -> Result<Self, RequestError> {
        refuse_unsupported(body)?;
        let (mut options, shared): (Options, SharedFields) = (fields(body)?, fields(body)?);
        options.max_tokens = shared.max_completion_tokens.or(options.max_tokens);
        options.include_stop_str_in_output = options.include_stop_str_in_output.or(shared.no_stop_trim);
        options.cache_salt = [options.cache_salt, shared.extra_key]
            .into_iter()
            .flatten()
            .reduce(|salt, key| format!("{salt:?}{key}"));
        options.thinking_token_budget = options.thinking_token_budget.or(thinking_budget(body)?);
        options.check()?;
        refuse_unless(body, "best_of", &[json!(1), json!(options.choices())])?;
        let mut ask =
            Self { format: fields::<FormatFields>(body)?.format()?, ..Self::plain(prompts, options) };
        ask.model = body["model"].as_str().unwrap_or_default().into();
        ask.add_special_tokens = shared.add_special_tokens.unwrap_or(ask.add_special_tokens);
        ask.lora_path = shared.lora_path.filter(|name| !name.is_empty());
        ask.prompt_logprobs =
            shared.prompt_logprobs.map(|count| alternatives("prompt_logprobs", count)).transpose()?;
        if ask.prompt_logprobs.is_some() && body["stream"] == true {
            return Err(invalid("prompt_logprobs", "it cannot go with `stream`"));
        }
        Ok(ask)
    }
}

/// The budget as Anthropic or OpenRouter spells it.
fn thinking_budget(body: &Value) -> Result<Option<i64>, RequestError> {
    let spellings = [("thinking", "budget_tokens"), ("reasoning", "max_tokens")];
    let Some((outer, inner)) = spellings.into_iter().find(|&(outer, inner)| !body[outer][inner].is_null())
    else {
        return Ok(None);
    };
    let budget = body[outer][inner].as_f64().filter(|&budget| budget >= 0.0 && budget.fract() == 0.0);
    budget
        .map(|budget| Some(budget as i64))
        .ok_or_else(|| invalid(format!("{outer}.{inner}"), "expected an integer from 0"))
}

pub(super) fn alternatives(field: &str, count: u32) -> Result<u32, RequestError> {
    match count {
        0..=MAX_TOP_LOGPROBS => Ok(count),
        _ => Err(invalid(field, format!("expected at most {MAX_TOP_LOGPROBS}, not {count}"))),
    }
}
