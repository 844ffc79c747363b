//! The sampling settings that need the tokenizer: bad words, the grammar and the thinking budget.

use pypto_proto::{BadWord, Grammar, Sampling, ThinkingBudget};

use super::Preprocessor;
use crate::chat::{Ending, Layout, Thinking, Tools, compile_grammar};
use crate::error::{RequestError, invalid};
use crate::request::api_request::{ApiRequest, Prompt};
use crate::request::options::{Options, check_token};
use crate::structured_output::Compiler;

impl Preprocessor {
    /// Returns the sampling settings that the prompts of one call share. Only a call with one prompt has a `layout`.
    pub(super) fn sampling(
        &self,
        request: &ApiRequest,
        options: &Options,
        layout: Option<&Layout>,
    ) -> Result<Sampling, RequestError> {
        let mut sampling = options.sampling(self.worker.vocab_size, &self.eos_tokens, &self.seeds)?;
        sampling.top_logprobs = request.top_logprobs.max(request.prompt_logprobs);
        sampling.bad_words = self.bad_words(options)?;
        if let Some(grammar) = self.grammar(request, layout.unwrap_or(&Layout::default()))? {
            // A finished structure ends the answer, whatever `ignore_eos` says.
            sampling.stop_tokens.extend(&grammar.end_tokens);
            sampling.grammar = Some(Grammar { ignore_eos: options.ignore_eos == Some(true), ..grammar });
        }
        Ok(sampling)
    }

    /// Returns the token sequences to ban. A word has other tokens after a space than at the start of a line, so both
    /// spellings are banned.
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

    fn grammar(&self, request: &ApiRequest, layout: &Layout) -> Result<Option<Grammar>, RequestError> {
        let tools = match (&request.prompts[0], &request.format) {
            (Prompt::Chat(conversation), Some(format)) if conversation.ending == Ending::Continue => {
                return Err(invalid(format.field, "it cannot apply to a message that is continued"));
            }
            (Prompt::Chat(conversation), _) => &conversation.tools,
            _ => &Tools::default(),
        };
        if request.format.is_none() && !tools.need_a_grammar() {
            return Ok(None);
        }
        let write = |compiler: &Compiler| compile_grammar(compiler, layout, tools, request.format.as_ref());
        Compiler::with(&self.grammar_checks, &self.eos_tokens, &request.account, write).map(Some)
    }

    /// Returns the thinking budget. There is none where the model cannot think, or where the answer ends before the
    /// budget does.
    pub(super) fn thinking_budget(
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
        // The rank needs the grammar vocabulary for a budget too, and building it later would hold up a step.
        let _ = self.vocabulary.load();
        Ok(Some(ThinkingBudget { tokens, begun: thinking == Thinking::Begun, closing }))
    }
}
