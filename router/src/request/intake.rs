//! Renders, tokenizes and checks prompts. It can take a while, so it stays off the async threads.

use std::sync::Arc;

use pypto_proto::Description;

use super::body::{Ask, Prompt};
use super::options::{Options, check_token};
use crate::chat::ChatTemplate;
use crate::error::{RequestError, invalid};
use crate::scheduler::Request;
use crate::text::{Encoded, Tokenizer};

/// For completions. Chat may fill the context.
pub const DEFAULT_MAX_TOKENS: u64 = 256;

/// One prompt, ready for the engine.
pub struct Prepared {
    pub request: Request,
    pub text: TextOptions,
}

/// How tokens become the text of the answer.
pub struct TextOptions {
    pub stop: Arc<[String]>,
    pub include_stop: bool,
    pub skip_special: bool,
    pub echo: Echo,
}

/// What the answer starts with.
#[derive(Default)]
pub enum Echo {
    #[default]
    Nothing,
    /// The prompt as it was sent, and the character at which each of its tokens starts.
    Text {
        text: String,
        offsets: Vec<usize>,
    },
    Tokens,
}

pub struct Intake {
    pub tokenizer: Arc<Tokenizer>,
    /// Or why there is none.
    pub template: Result<ChatTemplate, String>,
    pub defaults: Options,
    pub eos_tokens: Vec<u32>,
    pub worker: Description,
}

impl Intake {
    pub fn prepare(&self, ask: Ask) -> Result<Vec<Prepared>, RequestError> {
        let options = ask.options.or(&self.defaults);
        let stop: Arc<[String]> = options.stops().into();
        let limit = self.worker.max_sequence_tokens as usize;
        let prepare = |prompt: Prompt| {
            let (field, default_tokens) = match prompt {
                Prompt::Chat(_) => ("messages", u64::MAX),
                _ => ("prompt", DEFAULT_MAX_TOKENS),
            };
            let (prompt, echo) = self.tokenize(field, prompt, ask.add_special_tokens)?;
            let wanted = options.max_tokens_or(default_tokens);
            if prompt.len() + usize::from(wanted > 0) > limit {
                return Err(RequestError::TooLong { field, tokens: prompt.len().to_string(), limit });
            }
            let mut sampling = options.sampling(self.worker.vocab_size, &self.eos_tokens)?;
            sampling.top_logprobs = ask.top_logprobs;
            Ok(Prepared {
                request: Request {
                    name: String::new(),
                    max_tokens: wanted.min((limit - prompt.len()) as u64) as usize,
                    prompt,
                    sampling,
                    score_prompt: ask.echo && ask.top_logprobs.is_some(),
                    cache_salt: options.cache_salt.clone(),
                    priority: 0,
                    choice: 0,
                },
                text: TextOptions {
                    stop: Arc::clone(&stop),
                    include_stop: options.include_stop_str_in_output.unwrap_or(false),
                    skip_special: options.skip_special_tokens.unwrap_or(true),
                    echo: if ask.echo { echo } else { Echo::Nothing },
                },
            })
        };
        ask.prompts.into_iter().map(prepare).collect()
    }

    fn tokenize(
        &self,
        field: &'static str,
        prompt: Prompt,
        add_special: bool,
    ) -> Result<(Vec<u32>, Echo), RequestError> {
        let limit = self.worker.max_sequence_tokens as usize;
        let encode = |text: String| match self.tokenizer.encode(&text, add_special, limit) {
            Ok(Encoded::Tokens { ids, offsets }) => Ok((ids, Echo::Text { text, offsets })),
            Ok(Encoded::FarTooLong) => {
                Err(RequestError::TooLong { field, tokens: format!("more than {limit}"), limit })
            }
            Err(error) => Err(invalid(field, format!("it cannot be tokenized: {error}"))),
        };
        let (ids, echo) =
            match prompt {
                Prompt::Tokens(ids) => (ids, Echo::Tokens),
                Prompt::Text(text) => encode(text)?,
                Prompt::Chat(conversation) => {
                    let template = self.template.as_ref().map_err(|reason| invalid(field, reason))?;
                    let rendered = template.render(conversation);
                    encode(rendered.map_err(|error| {
                        invalid(field, format!("the chat template rejects them: {error}"))
                    })?)?
                }
            };
        // Text too, since a tokenizer may know tokens that the model has no embedding for.
        let highest = ids.iter().max().ok_or_else(|| invalid(field, "expected at least one token"))?;
        check_token(field, *highest, self.worker.vocab_size)?;
        Ok((ids, echo))
    }
}
