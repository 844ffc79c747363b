//! Renders, tokenizes and checks prompts. It can take a while, so it stays off the async threads.

use std::sync::Arc;

use pypto_grammar::Vocabulary;
use pypto_proto::{Description, Grammar};

use super::ask::{Ask, Prompt};
use super::options::{Options, check_token};
use super::seeds::Seeds;
use crate::chat::{Dialect, Ending, Layout, Tools};
use crate::error::{RequestError, invalid};
use crate::lora::Adapters;
use crate::scheduler::Request;
use crate::structure::{Compiler, Format};
use crate::text::{Encoded, Tokenizer};

/// For completions. Chat may fill the context.
pub const DEFAULT_MAX_TOKENS: u64 = 256;
/// Each choice has its own copy of the grammar.
const MAX_GRAMMAR_COPIES_BYTES: usize = 128 << 20;
/// Clients count tokens to learn that a prompt does not fit, so counting goes well past the context.
const LEAST_COUNTED_TOKENS: usize = 1 << 18;
/// Odd and far from any small number, so that choices do not repeat those of neighbouring seeds.
const SEED_STRIDE: u64 = 0xd1b5_4a32_d192_ed03;

/// One choice for one prompt, ready for the engine.
#[derive(Clone)]
pub struct Prepared {
    pub request: Request,
    pub text: TextOptions,
}

/// How tokens become the answer.
#[derive(Clone)]
pub struct TextOptions {
    pub stop: Arc<[String]>,
    pub include_stop: bool,
    pub skip_special: bool,
    pub echo: Echo,
    /// Absent when all of it is text.
    pub layout: Option<Layout>,
}

/// What the answer starts with.
#[derive(Clone, Default)]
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
    pub vocabulary: Arc<Vocabulary>,
    pub dialect: Dialect,
    pub defaults: Options,
    pub eos_tokens: Vec<u32>,
    pub worker: Description,
    pub seeds: Seeds,
    pub adapters: Option<Adapters>,
}

impl Intake {
    /// The choices of the first prompt, then those of the next.
    pub fn prepare(&self, ask: Ask) -> Result<Vec<Prepared>, RequestError> {
        let score_prompt = ask.echo && ask.top_logprobs.is_some();
        if score_prompt && self.worker.last_logits_only {
            let reason =
                "this server's executor gives no log-probabilities for a prompt; leave out echo or logprobs";
            return Err(invalid("echo", reason));
        }
        let adapter = self.adapters.as_ref().map_or(Ok(None), |adapters| adapters.find(&ask.model))?;
        let options = ask.options.clone().or(&self.defaults);
        let stop: Arc<[String]> = options.stops().cloned().collect();
        let limit = self.worker.max_sequence_tokens as usize;
        let (mut prepared, mut shared_grammar) = (Vec::new(), None);
        for prompt in &ask.prompts {
            let (ids, echo) = self.tokenize(&ask, prompt, limit)?;
            let (layout, default_tokens) = match (prompt, &echo) {
                (Prompt::Chat(conversation), Echo::Text { text, .. }) => {
                    (Some(self.dialect.layout(conversation, text, ask.format.is_some())), u64::MAX)
                }
                _ => (None, DEFAULT_MAX_TOKENS),
            };
            let wanted = options.max_tokens_or(default_tokens);
            if ids.len() + usize::from(wanted > 0) > limit {
                return Err(RequestError::TooLong {
                    field: prompt.field(),
                    tokens: ids.len().to_string(),
                    limit,
                });
            }
            // Text too, since a tokenizer may know tokens that the model has no embedding for.
            let highest =
                ids.iter().max().ok_or_else(|| invalid(prompt.field(), "expected at least one token"))?;
            check_token(prompt.field(), *highest, self.worker.vocab_size)?;

            let mut sampling = options.sampling(self.worker.vocab_size, &self.eos_tokens, &self.seeds)?;
            sampling.top_logprobs = ask.top_logprobs;
            if prepared.is_empty() {
                shared_grammar = self.grammar(&ask, prompt, layout.unwrap_or_default())?;
            }
            if let Some(grammar) = shared_grammar.clone() {
                // A finished structure ends the answer, whatever `ignore_eos` says.
                sampling.stop_tokens.extend(&grammar.end_tokens);
                sampling.grammar = Some(Grammar { ignore_eos: options.ignore_eos == Some(true), ..grammar });
            }
            let request = Request {
                name: String::new(),
                max_tokens: wanted.min((limit - ids.len()) as u64) as usize,
                prompt: ids,
                sampling,
                score_prompt,
                cache_salt: options.cache_salt.clone(),
                adapter: adapter.clone(),
                priority: options.priority.unwrap_or(0),
                choice: 0,
            };
            let text = TextOptions {
                stop: Arc::clone(&stop),
                include_stop: options.include_stop_str_in_output.unwrap_or(false),
                skip_special: options.skip_special_tokens.unwrap_or(true),
                echo: if ask.echo { echo } else { Echo::Nothing },
                layout: layout.filter(|_| ask.parse),
            };
            for (choice, mut copy) in
                (0..).zip(std::iter::repeat_n(Prepared { request, text }, options.choices()))
            {
                copy.request.choice = choice;
                copy.request.sampling.seed =
                    copy.request.sampling.seed.wrapping_add(choice.wrapping_mul(SEED_STRIDE));
                prepared.push(copy);
            }
        }
        Ok(prepared)
    }

    /// The tokens of the first prompt, whether or not they fit the context.
    pub fn tokens(&self, ask: &Ask) -> Result<Vec<u32>, RequestError> {
        let limit = self.most_counted();
        self.tokenize(ask, &ask.prompts[0], limit).map(|(ids, _)| ids).map_err(|error| match error {
            RequestError::TooLong { field, .. } => {
                invalid(field, format!("it has over {limit} tokens, the most that are counted"))
            }
            other => other,
        })
    }

    pub fn most_counted(&self) -> usize {
        LEAST_COUNTED_TOKENS.max(2 * self.worker.max_sequence_tokens as usize)
    }

    fn grammar(&self, ask: &Ask, prompt: &Prompt, layout: Layout) -> Result<Option<Grammar>, RequestError> {
        let tools = match (prompt, &ask.format) {
            (Prompt::Chat(conversation), Some(format)) if conversation.ending == Ending::Continue => {
                return Err(invalid(format.field, "it cannot apply to a message that is continued"));
            }
            (Prompt::Chat(conversation), _) => &conversation.tools,
            _ => &Tools::default(),
        };
        let compiler = Compiler { vocabulary: &self.vocabulary, end_tokens: &self.eos_tokens };
        let grammar = compiler.compile(layout, tools, ask.format.as_ref())?;
        let copies = ask.prompts.len() * ask.options.choices();
        if grammar.as_ref().is_some_and(|grammar| copies * grammar.source.len() > MAX_GRAMMAR_COPIES_BYTES) {
            return Err(invalid(
                prompt.field(),
                format!("{copies} answers are too many for so large a grammar"),
            ));
        }
        Ok(grammar)
    }

    fn tokenize(&self, ask: &Ask, prompt: &Prompt, limit: usize) -> Result<(Vec<u32>, Echo), RequestError> {
        let text = match prompt {
            Prompt::Tokens(ids) => return Ok((ids.clone(), Echo::Tokens)),
            Prompt::Text(text) => text.clone(),
            Prompt::Chat(conversation) => {
                self.dialect.render(conversation, ask.format.as_ref().and_then(Format::schema))?
            }
        };
        let field = prompt.field();
        match self.tokenizer.encode(&text, ask.add_special_tokens, limit) {
            Ok(Encoded::Tokens { ids, offsets }) => Ok((ids, Echo::Text { text, offsets })),
            Ok(Encoded::FarTooLong) => {
                Err(RequestError::TooLong { field, tokens: format!("more than {limit}"), limit })
            }
            Err(error) => Err(invalid(field, format!("it cannot be tokenized: {error}"))),
        }
    }
}

impl Prompt {
    fn field(&self) -> &'static str {
        if matches!(self, Self::Chat(_)) { "messages" } else { "prompt" }
    }
}
