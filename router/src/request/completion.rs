//! The body of `/v1/completions`.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::ask::{Ask, Prompt, alternatives, fields};
use super::unsupported::refuse_unless;
use crate::error::{RequestError, invalid};

const MAX_PROMPTS: usize = 2048;

#[derive(Deserialize, ToSchema)]
pub struct CompletionFields {
    prompt: Prompts,
    logprobs: Option<u32>,
    echo: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, a list of token ids from 0, or a list of either")]
enum Prompts {
    One(OnePrompt),
    Many(Vec<OnePrompt>),
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum OnePrompt {
    Text(String),
    Tokens(Vec<u32>),
}

impl Ask {
    pub fn completion(body: &Value) -> Result<Self, RequestError> {
        let own: CompletionFields = fields(body)?;
        refuse_unless(body, "suffix", &[json!("")])?;
        let prompts = match own.prompt {
            Prompts::One(prompt) => vec![prompt],
            Prompts::Many(prompts) => prompts,
        };
        let prompts = prompts.into_iter().map(|prompt| match prompt {
            OnePrompt::Text(text) => Prompt::Text(text),
            OnePrompt::Tokens(ids) => Prompt::Tokens(ids),
        });
        let ask = Self::new(prompts.collect(), body)?;
        if ask.prompts.len() * ask.options.choices() > MAX_PROMPTS {
            return Err(invalid(
                "prompt",
                format!("expected at most {MAX_PROMPTS} prompts, counting each `n` times"),
            ));
        }
        let top_logprobs = own.logprobs.map(|count| alternatives("logprobs", count)).transpose()?;
        Ok(Self { top_logprobs, echo: own.echo.unwrap_or(false), ..ask })
    }
}
