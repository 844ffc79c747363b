//! The one form that every API's request is translated to. Unknown fields are ignored, but a field that
//! other servers act on and this one cannot is refused.

use pypto_common::files::from_object;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::format::FormatFields;
use super::options::Options;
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
    pub prompts: Vec<Prompt>,
    pub options: Options,
    pub format: Option<Format>,
    /// Report log-probabilities, with this many alternatives.
    pub top_logprobs: Option<u32>,
    pub echo: bool,
    /// Whether the tokenizer adds its own tokens, such as BOS, to a text.
    pub add_special_tokens: bool,
    /// Whether the answer to a conversation is split into thinking, text and calls.
    pub parse: bool,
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
            prompts,
            options,
            format: None,
            top_logprobs: None,
            echo: false,
            add_special_tokens,
            parse: true,
        }
    }

    /// With the fields that all APIs share.
    pub(super) fn new(prompts: Vec<Prompt>, body: &Value) -> Result<Self, RequestError> {
        refuse_unless(body, "use_beam_search", &[json!(false)])?;
        refuse_unless(body, "bad_words", &[json!([])])?;
        let others = ["allowed_token_ids", "prompt_logprobs", "prompt_embeds", "truncate_prompt_tokens"];
        others.into_iter().try_for_each(|field| refuse_unless(body, field, &[]))?;

        let (mut options, shared): (Options, SharedFields) = (fields(body)?, fields(body)?);
        options.max_tokens = shared.max_completion_tokens.or(options.max_tokens);
        options.check()?;
        refuse_unless(body, "best_of", &[json!(1), json!(options.choices())])?;
        let mut ask =
            Self { format: fields::<FormatFields>(body)?.format()?, ..Self::plain(prompts, options) };
        ask.model = body["model"].as_str().unwrap_or_default().into();
        ask.add_special_tokens = shared.add_special_tokens.unwrap_or(ask.add_special_tokens);
        if ask.options.max_tokens == Some(0) && matches!(ask.prompts[..], [Prompt::Chat(_)]) {
            let field =
                if shared.max_completion_tokens.is_some() { "max_completion_tokens" } else { "max_tokens" };
            return Err(invalid(field, "expected at least 1"));
        }
        Ok(ask)
    }
}

/// Refuses `field` unless it is absent, null or one of `harmless`.
pub(super) fn refuse_unless(body: &Value, field: &str, harmless: &[Value]) -> Result<(), RequestError> {
    if body[field].is_null() || harmless.contains(&body[field]) {
        return Ok(());
    }
    let mut values: Vec<_> = harmless.iter().map(Value::to_string).collect();
    values.dedup();
    Err(match values.is_empty() {
        true => invalid(field, "this server does not support it"),
        false => invalid(field, format!("this server supports only {}", values.join(" or "))),
    })
}

pub(super) fn alternatives(field: &str, count: u32) -> Result<u32, RequestError> {
    match count {
        0..=MAX_TOP_LOGPROBS => Ok(count),
        _ => Err(invalid(field, format!("expected at most {MAX_TOP_LOGPROBS}, not {count}"))),
    }
}
