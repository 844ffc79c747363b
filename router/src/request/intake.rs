//! Renders, tokenizes and checks prompts. It can take a while, so it stays off the async threads.

use std::sync::Arc;

use prost::Message;
use pypto_grammar::Vocabulary;
use pypto_proto::{BadWord, Description, Grammar, Sampling, ThinkingBudget};

use super::ask::{Ask, Prompt};
use super::options::{Options, Side, check_token};
use super::seeds::Seeds;
use crate::budget::tree_bytes;
use crate::chat::{Dialect, Ending, Layout, Thinking, Tools, compile_grammar};
use crate::error::{RequestError, brief, invalid};
use crate::lora::Adapters;
use crate::scheduler::{Adapter, Request};
use crate::structure::{Compiler, Format, GrammarChecks};
use crate::text::{Encoded, Tokenizer, Writing};

const DEFAULT_MAX_TOKENS: u64 = 256;
/// This many of a prompt's last tokens show whether it has opened or closed the thinking.
const TAIL_TOKENS: usize = 32;
/// While a text is encoded, each byte has its offsets and each token its spelling.
const ENCODING_BYTES_PER_BYTE: usize = 128;
/// This allows for a request's job, parser and channels.
const REQUEST_BYTES: usize = 4 << 10;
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

impl Prepared {
    /// The memory of the tools and the stop strings, which all requests of a call share.
    pub fn shared_bytes(&self) -> usize {
        let tools = self.text.layout.iter().flat_map(|layout| layout.tools.iter());
        // A custom tool has its grammar once in its parameters and once beside them.
        tools.map(|tool| 2 * tree_bytes(&tool.parameters)).chain(self.text.stop.iter().map(String::len)).sum()
    }

    /// The memory that it takes until it ends, without its answer. The engine copies its tokens and settings.
    pub fn bytes(&self) -> usize {
        let echo = if let Echo::Text { text, offsets } = &self.text.echo {
            text.len() + size_of_val(&offsets[..])
        } else {
            0
        };
        REQUEST_BYTES
            + 3 * (size_of_val(&self.request.prompt[..]) + self.request.sampling.encoded_len())
            + echo
    }
}

/// How tokens become the answer.
#[derive(Clone)]
pub struct TextOptions {
    pub stop: Arc<[String]>,
    pub include_stop: bool,
    pub skip_special: bool,
    pub echo: Echo,
    pub report_prompt_scores: bool,
    /// Absent when all of it is text.
    pub layout: Option<Layout>,
    /// A space at the answer's start is the tokenizer's, and no part of the text.
    pub strip_first_space: bool,
    /// The end of the context comes before the `max_tokens` that was asked for.
    pub ends_with_context: bool,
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

/// What a checkpoint's generation settings demand of every answer.
#[derive(Default)]
pub struct CheckpointRules {
    pub bad_words: Vec<Vec<u32>>,
    pub stops: Vec<String>,
    /// The most tokens in a prompt and its answer, unless something gives `max_tokens`.
    pub max_length: Option<u64>,
}

pub struct Intake {
    pub tokenizer: Arc<Tokenizer>,
    pub vocabulary: Arc<Vocabulary>,
    pub grammar_checks: Arc<GrammarChecks>,
    pub dialect: Dialect,
    pub defaults: Options,
    /// Whether a chat without `max_tokens` may go on to the end of the context.
    pub chat_fills_context: bool,
    pub rules: CheckpointRules,
    pub eos_tokens: Vec<u32>,
    pub worker: Description,
    pub seeds: Seeds,
    pub adapters: Option<Adapters>,
}

impl Intake {
    /// The choices of the first prompt, then those of the next.
    pub fn prepare(&self, ask: Ask) -> Result<Vec<Prepared>, RequestError> {
        let score_prompt = ask.prompt_logprobs.is_some() || ask.echo && ask.top_logprobs.is_some();
        if score_prompt && self.worker.last_logits_only {
            let field = if ask.prompt_logprobs.is_some() { "prompt_logprobs" } else { "echo" };
            return Err(invalid(field, "this server's executor gives no log-probabilities for a prompt"));
        }
        let (adapter, options) = (self.adapter(&ask)?, ask.options.clone().or(&self.defaults));
        let stop: Arc<[String]> = options.stops().chain(&self.rules.stops).cloned().collect();
        let (mut prepared, mut shared) = (Vec::new(), None);
        for prompt in &ask.prompts {
            let (ids, echo) = self.tokenize_to_fit(&ask, &options, prompt)?;
            let wanted = self.wanted_tokens(&options, prompt, ids.len())?;
            let room = self.context() - ids.len();
            let max_tokens = wanted.min(room as u64) as usize;
            let tail =
                ids[ids.len().saturating_sub(TAIL_TOKENS)..].iter().flat_map(|&id| self.tokenizer.bytes(id));
            let tail = String::from_utf8_lossy(&tail.collect::<Vec<_>>()).into_owned();
            let conversation =
                if let Prompt::Chat(conversation) = prompt { Some(conversation) } else { None };
            let layout = conversation.map(|chat| Layout {
                has_thinking_budget: options
                    .thinking_token_budget
                    .is_some_and(|budget| (0..max_tokens as i64).contains(&budget)),
                ..self.dialect.layout(chat, &tail, ask.format.is_some())
            });

            let mut sampling = match &shared {
                None => shared.insert(self.sampling(&ask, &options, layout.as_ref())?).clone(),
                Some(shared) => Sampling { seed: options.seed(&self.seeds), ..shared.clone() },
            };
            let thinking = match &layout {
                Some(layout) => layout.thinking,
                None if ask.format.is_some() => Thinking::Never,
                None => self.dialect.thinking_after(&tail),
            };
            sampling.thinking_budget = self.thinking_budget(&options, thinking, &sampling, max_tokens)?;
            let request = Request {
                name: String::new(),
                max_tokens,
                prompt: ids,
                sampling,
                score_prompt,
                cache_salt: options.cache_salt.clone(),
                adapter: adapter.clone(),
                priority: options.priority.unwrap_or(0),
                choice: 0,
                index_in_call: 0,
            };
            let starts_a_message = conversation.is_some_and(|chat| chat.ending != Ending::Continue);
            let text = TextOptions {
                stop: Arc::clone(&stop),
                include_stop: options.include_stop_str_in_output.unwrap_or(false),
                skip_special: options.skip_special_tokens.unwrap_or(true),
                echo: if ask.echo { echo } else { Echo::Nothing },
                report_prompt_scores: ask.prompt_logprobs.is_some(),
                layout: layout.filter(|_| ask.parse),
                strip_first_space: starts_a_message
                    && ask.format.is_none()
                    && self.tokenizer.strips_first_space(),
                ends_with_context: wanted > room as u64,
            };
            let first = Prepared { request, text };
            ask.account.keep(first.bytes() * options.choices())?;
            for (choice, mut copy) in (0..).zip(std::iter::repeat_n(first, options.choices())) {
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
        self.tokenize_all(ask, &ask.prompts[0]).map(|(ids, _)| ids)
    }

    pub fn most_counted(&self) -> usize {
        LEAST_COUNTED_TOKENS.max(2 * self.context())
    }

    fn context(&self) -> usize {
        self.worker.max_sequence_tokens as usize
    }

    fn adapter(&self, ask: &Ask) -> Result<Option<Arc<Adapter>>, RequestError> {
        let find = |name| self.adapters.as_ref().map_or(Ok(None), |adapters| adapters.find(name));
        let by_model = find(&ask.model)?;
        let Some(name) = &ask.lora_path else { return Ok(by_model) };
        match find(name).ok().flatten() {
            None => Err(invalid("lora_path", format!("no adapter named {:?} is loaded", brief(name)))),
            Some(_) if by_model.is_some() && ask.model != *name => {
                Err(invalid("lora_path", "`model` names another adapter"))
            }
            adapter => Ok(adapter),
        }
    }

    /// The most tokens that the answer may have, before the context limits it.
    fn wanted_tokens(&self, options: &Options, prompt: &Prompt, length: usize) -> Result<u64, RequestError> {
        let mut default = if self.chat_fills_context && matches!(prompt, Prompt::Chat(_)) {
            u64::MAX
        } else {
            DEFAULT_MAX_TOKENS
        };
        let mut limit = self.context();
        if let Some(max_length) = self.rules.max_length.filter(|_| options.max_tokens.is_none()) {
            limit = limit.min(max_length as usize);
            default = default.min(max_length.saturating_sub(length as u64).max(1));
        }
        let wanted = options.max_tokens_or(default);
        match length + usize::from(wanted > 0) {
            least if least > self.context() => Err(RequestError::TooLong {
                field: prompt.field(),
                tokens: length.to_string(),
                limit: self.context(),
            }),
            least if least > limit => Err(invalid(
                "max_tokens",
                format!("it is needed, since the prompt is past the checkpoint's max_length of {limit}"),
            )),
            _ => Ok(wanted),
        }
    }

    /// What the prompts of one call share. Only a call with one prompt has a `layout`.
    fn sampling(
        &self,
        ask: &Ask,
        options: &Options,
        layout: Option<&Layout>,
    ) -> Result<Sampling, RequestError> {
        let mut sampling = options.sampling(self.worker.vocab_size, &self.eos_tokens, &self.seeds)?;
        sampling.top_logprobs = ask.top_logprobs.max(ask.prompt_logprobs);
        sampling.bad_words = self.bad_words(options)?;
        if let Some(grammar) = self.grammar(ask, layout.unwrap_or(&Layout::default()))? {
            // A finished structure ends the answer, whatever `ignore_eos` says.
            sampling.stop_tokens.extend(&grammar.end_tokens);
            sampling.grammar = Some(Grammar { ignore_eos: options.ignore_eos == Some(true), ..grammar });
        }
        Ok(sampling)
    }

    /// A word has other tokens after a space than at the start of a line, so both spellings are ruled out.
    fn bad_words(&self, options: &Options) -> Result<Vec<BadWord>, RequestError> {
        let mut words = self.rules.bad_words.clone();
        for word in options.bad_words.iter().flatten().map(|word| word.trim_start()) {
            for spelling in [word, &format!(" {word}")] {
                words.push(
                    self.tokenizer.ids(spelling).map_err(|error| invalid("bad_words", error.to_string()))?,
                );
            }
        }
        words.retain(|word| word.iter().max().is_some_and(|&highest| highest < self.worker.vocab_size));
        Ok(words.into_iter().map(|tokens| BadWord { tokens }).collect())
    }

    fn grammar(&self, ask: &Ask, layout: &Layout) -> Result<Option<Grammar>, RequestError> {
        let tools = match (&ask.prompts[0], &ask.format) {
            (Prompt::Chat(conversation), Some(format)) if conversation.ending == Ending::Continue => {
                return Err(invalid(format.field, "it cannot apply to a message that is continued"));
            }
            (Prompt::Chat(conversation), _) => &conversation.tools,
            _ => &Tools::default(),
        };
        if ask.format.is_none() && !tools.need_a_grammar() {
            return Ok(None);
        }
        let write = |compiler: &Compiler| compile_grammar(compiler, layout, tools, ask.format.as_ref());
        Compiler::with(&self.grammar_checks, &self.eos_tokens, &ask.account, write).map(Some)
    }

    /// There is none where the model cannot think, or where the answer ends before the budget does.
    fn thinking_budget(
        &self,
        options: &Options,
        thinking: Thinking,
        sampling: &Sampling,
        max_tokens: usize,
    ) -> Result<Option<ThinkingBudget>, RequestError> {
        let can_think =
            thinking != Thinking::Never && !(thinking == Thinking::Off && sampling.grammar.is_some());
        let budget = options.thinking_token_budget.and_then(|budget| u32::try_from(budget).ok());
        let Some(tokens) = budget.filter(|&budget| can_think && (budget as usize) < max_tokens) else {
            return Ok(None);
        };
        let closing = self.tokenizer.ids(self.dialect.end_of_thinking());
        let mut closing = closing.map_err(|error| invalid("thinking_token_budget", error.to_string()))?;
        // A sentencepiece tokenizer puts a space of its own before a text.
        closing.retain(|&token| self.tokenizer.bytes(token) != b" ");
        check_token(
            "thinking_token_budget",
            closing.iter().copied().max().unwrap_or(0),
            self.worker.vocab_size,
        )?;
        // The rank needs the vocabulary for this too, and building it later would hold up a step.
        let _ = self.vocabulary.load();
        Ok(Some(ThinkingBudget { tokens, begun: thinking == Thinking::Begun, closing }))
    }

    /// The prompt's tokens after any truncation. There is at least one, and the model knows them all.
    fn tokenize_to_fit(
        &self,
        ask: &Ask,
        options: &Options,
        prompt: &Prompt,
    ) -> Result<(Vec<u32>, Echo), RequestError> {
        let (mut ids, mut echo) = match options.truncate_prompt_tokens {
            None => self.tokenize(ask, prompt, self.context())?,
            Some(_) => self.tokenize_all(ask, prompt)?,
        };
        let fitting = || self.context().saturating_sub(options.max_tokens.unwrap_or(1) as usize).max(1);
        let kept = options.truncate_prompt_tokens.map(|kept| kept.try_into().unwrap_or_else(|_| fitting()));
        if let Some(kept) = kept.filter(|&kept| kept < ids.len()) {
            let start = if options.truncation_side == Some(Side::Right) { 0 } else { ids.len() - kept };
            (ids, echo) = (ids[start..start + kept].into(), Echo::Tokens);
        }
        // A tokenizer may know tokens that the model has no embedding for.
        let highest =
            ids.iter().max().ok_or_else(|| invalid(prompt.field(), "expected at least one token"))?;
        check_token(prompt.field(), *highest, self.worker.vocab_size)?;
        Ok((ids, echo))
    }

    fn tokenize_all(&self, ask: &Ask, prompt: &Prompt) -> Result<(Vec<u32>, Echo), RequestError> {
        let limit = self.most_counted();
        self.tokenize(ask, prompt, limit).map_err(|error| match error {
            RequestError::TooLong { field, .. } => {
                invalid(field, format!("it has over {limit} tokens, the most that are counted"))
            }
            other => other,
        })
    }

    fn tokenize(&self, ask: &Ask, prompt: &Prompt, limit: usize) -> Result<(Vec<u32>, Echo), RequestError> {
        let text = match prompt {
            Prompt::Tokens(ids) => return Ok((ids.clone(), Echo::Tokens)),
            Prompt::Text(text) => text.clone(),
            Prompt::Chat(conversation) => {
                self.dialect.render(conversation, ask.format.as_ref().and_then(Format::schema))?
            }
        };
        let (field, is_escaped) = (prompt.field(), matches!(prompt, Prompt::Chat(_)));
        let writing = Writing { is_escaped, add_special_tokens: ask.add_special_tokens };
        let failure = |error| invalid(field, format!("it cannot be tokenized: {error}"));
        let _rendered = ask.account.hold(text.len())?;
        if self.tokenizer.is_far_too_long(&text, writing, limit).map_err(failure)? {
            return Err(RequestError::TooLong { field, tokens: format!("more than {limit}"), limit });
        }
        let _encoding = ask.account.hold(text.len() * ENCODING_BYTES_PER_BYTE)?;
        let Encoded { ids, offsets } = self.tokenizer.encode(&text, writing).map_err(failure)?;
        Ok((ids, Echo::Text { text, offsets }))
    }
}

impl Prompt {
    fn field(&self) -> &'static str {
        if matches!(self, Self::Chat(_)) { "messages" } else { "prompt" }
    }
}
