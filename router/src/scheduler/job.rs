//! A request as the scheduler keeps it, through any number of admissions.

use std::mem::take;
use std::sync::Arc;

use pypto_proto::{Admission, Sampling, Token, WorkResult};

use super::Adapter;
use super::cache::Cache;
use super::prefix::{History, root};
use super::recovery::Record;

/// `max_tokens` is often a mere ceiling, so routing expects no more than this of it.
const EXPECTED_TOKENS: usize = 128;

/// Lower ids are older and go first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// The place of a job in the queue: its priority, its call and its own id.
pub type Order = (i64, RequestId, RequestId);

/// One admission of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(pub u64);

/// One prompt to continue. It has been checked against the worker's description.
#[derive(Clone, Debug)]
pub struct Request {
    /// What the logs call it. When it is empty, it is not logged.
    pub name: String,
    pub prompt: Vec<u32>,
    pub max_tokens: usize,
    pub sampling: Sampling,
    /// Report a log-probability for each prompt token after the first.
    pub score_prompt: bool,
    pub cache_salt: Option<String>,
    pub adapter: Option<Arc<Adapter>>,
    /// Lower goes first.
    pub priority: i64,
    /// Which of its prompt's `n` choices this is. Their ids are consecutive.
    pub choice: u64,
    /// Which of its call's requests this is. Their ids are consecutive too.
    pub index_in_call: u64,
}

/// What a step did for a request.
#[derive(Debug)]
pub struct Update {
    pub request: RequestId,
    /// In the first update only.
    pub prefill: Option<Prefill>,
    pub tokens: Vec<Token>,
    pub end: Option<End>,
}

#[derive(Debug, Default)]
pub struct Prefill {
    pub cached_tokens: usize,
    pub scores: Vec<Token>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum End {
    /// The last token is a stop token.
    Stop,
    Length,
    Failed(String),
}

impl End {
    /// Whether the request's own grammar or lists of tokens are the cause of a failure, and not the model.
    pub fn is_its_own_fault(&self) -> bool {
        matches!(self, Self::Failed(reason) if reason.starts_with(pypto_grammar::FAILED))
    }
}

pub struct Job {
    pub id: RequestId,
    /// The first request of its call, which stands for the call.
    pub(super) call: RequestId,
    pub(super) history: History,
    /// How many of its tokens the prefix cache lacked when it joined the queue.
    pub(super) uncached: usize,
    /// The id of the next sequence at the time when it first found too few pages. A preemption does not reset it.
    pub(super) blocked_since: Option<SequenceId>,
    /// The first choice for the same prompt, whose pages this one will share.
    pub leader: Option<RequestId>,
    pub(super) adapter: Option<Arc<Adapter>>,
    pub(super) priority: i64,
    pub(super) record: Record,
    name: String,
    prompt_len: usize,
    max_tokens: usize,
    sampling: Sampling,
    score_prompt: bool,
    /// Until it has been reported.
    prefill: Option<Prefill>,
    admitted_before: bool,
}

impl Job {
    pub fn new(id: RequestId, request: Request, cache: &Cache) -> Self {
        let Request {
            name,
            prompt,
            max_tokens,
            sampling,
            score_prompt,
            cache_salt,
            adapter,
            priority,
            choice,
            index_in_call,
        } = request;
        Self {
            id,
            call: RequestId(id.0 - index_in_call),
            uncached: prompt.len(),
            blocked_since: None,
            leader: (choice > 0).then(|| RequestId(id.0 - choice)),
            priority,
            name,
            record: Record::default(),
            prompt_len: prompt.len(),
            history: cache.history(prompt, root(cache_salt.as_deref(), adapter.as_deref())),
            adapter,
            max_tokens,
            sampling,
            score_prompt,
            prefill: Some(Prefill::default()),
            admitted_before: false,
        }
    }

    pub fn len(&self) -> usize {
        self.history.tokens.len()
    }

    pub(super) fn order(&self) -> Order {
        (self.priority, self.call, self.id)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Roughly how many tokens are left to compute after the first `done`.
    pub fn workload(&self, done: usize) -> usize {
        self.len().saturating_sub(done) + EXPECTED_TOKENS.min(self.prompt_len + self.max_tokens - self.len())
    }

    pub fn is_new(&self) -> bool {
        !self.admitted_before
    }

    /// How many tokens can ever be run after the first `planned`. The last is sampled, but never run.
    pub fn room(&self, planned: usize) -> usize {
        self.prompt_len + self.max_tokens.saturating_sub(1) - planned
    }

    /// How many tokens could be planned after the first `planned`.
    pub fn pending(&self, planned: usize) -> usize {
        // Past the known tokens there is always one more, which the worker is about to sample.
        self.len()
            .saturating_sub(planned)
            .max(1)
            .min(self.room(planned))
            .min(self.record.chunk_limit(planned))
    }

    /// The first prompt position that still lacks a score.
    fn unscored(&self) -> Option<usize> {
        self.prefill.as_ref().filter(|_| self.score_prompt).map(|prefill| prefill.scores.len() + 1)
    }

    /// How much may come from the prefix cache, which holds no logits.
    pub fn reusable(&self) -> usize {
        self.unscored().unwrap_or(self.len()) - 1
    }

    pub fn admit(&mut self, sequence: SequenceId, cached: usize) -> Admission {
        if let Some(prefill) = self.prefill.as_mut().filter(|_| !self.admitted_before) {
            prefill.cached_tokens = cached;
        }
        self.admitted_before = true;
        Admission {
            sequence: sequence.0,
            tokens: self.history.tokens.clone(),
            prompt_tokens: self.prompt_len as u32,
            cached_tokens: cached as u32,
            score_from: self.unscored().map(|position| position as u32),
            sampling: Some(self.sampling.clone()),
            request_id: self.name.clone(),
            adapter_slot: None,
        }
    }

    /// `None` while the prompt is still being read.
    pub fn absorb(&mut self, mut result: WorkResult) -> Option<Update> {
        self.record.reached(result.computed_tokens as usize);
        let mut update = Update { request: self.id, prefill: None, tokens: Vec::new(), end: None };
        if let Some(error) = result.error {
            return Some(Update { end: Some(End::Failed(error)), ..update });
        }
        if let Some(prefill) = &mut self.prefill {
            prefill.scores.append(&mut result.scored_prompt);
        }
        if result.sampled.is_empty() {
            return None;
        }
        update.prefill = take(&mut self.prefill);
        let (limit, mut tokens) = (self.prompt_len + self.max_tokens, result.sampled);
        tokens.truncate(limit - self.len());
        let stop = tokens.iter().position(|token| self.sampling.stop_tokens.contains(&token.id));
        tokens.truncate(stop.map_or(usize::MAX, |index| index + 1));
        self.history.tokens.extend(tokens.iter().map(|token| token.id));
        let end = stop.map(|_| End::Stop).or((self.len() == limit).then_some(End::Length));
        Some(Update { tokens, end, ..update })
    }
}
