//! Made-up steps, run at start-up so that a card meets its largest needs and records its graphs before
//! any request does. They go through the executor, so they suit any model. All ranks make the same ones.

use anyhow::Result;
use pypto_proto::{Admission, Description, NewPages, Sampling, Step, Work, Workload};

use crate::budget::Limits;
use crate::executor::Executor;

pub struct Rehearsal<'a> {
    pub executor: &'a mut dyn Executor,
    pub limits: &'a Description,
    pub timeout_ms: u64,
    /// Called after each step.
    pub advanced: &'a dyn Fn(),
}

/// A sequence that has `cached` tokens, and runs `tokens` more.
#[derive(Clone, Copy)]
struct Part {
    cached: u32,
    tokens: u32,
    /// Whether its prompt's log-probabilities are wanted.
    is_scored: bool,
    /// Whether it uses an adapter, if there can be any.
    is_adapted: bool,
}

const ONE_TOKEN: Part = Part { cached: 0, tokens: 1, is_scored: false, is_adapted: false };

/// Enough pages of full history for any of these steps. Fused attention wants as many as a context spans.
pub fn pages(limits: &Limits) -> u32 {
    let fullest = limits.step_tokens.div_ceil(limits.page_tokens) + 2 * limits.sequences + 2;
    fullest.max(limits.sequence_tokens.div_ceil(limits.page_tokens))
}

impl Rehearsal<'_> {
    /// The most tokens, with `logit_rows` whole rows of logits; the most sequences, with the most
    /// candidates; and the longest context.
    pub fn worst_cases(&mut self, logit_rows: u32, candidates: u32) -> Result<()> {
        let Description { max_step_tokens, max_sequence_tokens, .. } = *self.limits;
        let (count, longest) =
            (self.limits.max_sequences.min(max_step_tokens), (max_sequence_tokens - 1).max(1));
        let part = |index: u32| {
            let tokens = ((max_step_tokens + index) / count).min(longest);
            Part { cached: 0, tokens, is_scored: index * tokens < logit_rows, is_adapted: true }
        };
        self.run((0..count).map(part), Sampling { top_logprobs: Some(0), ..Sampling::greedy() })?;
        let sampled = Sampling { temperature: 1.0, top_k: candidates, ..Sampling::greedy() };
        self.run((0..count).map(|_| ONE_TOKEN), sampled)?;
        self.run([Part { cached: longest - 1, ..ONE_TOKEN }].into_iter(), Sampling::greedy())
    }

    pub fn decode(&mut self, sequences: u32) -> Result<()> {
        self.run((0..sequences.min(self.limits.max_step_tokens)).map(|_| ONE_TOKEN), Sampling::greedy())
    }

    /// Runs as many of `parts` as the pools hold, then a step with their drafts if they have any.
    fn run(&mut self, parts: impl Iterator<Item = Part>, sampling: Sampling) -> Result<()> {
        let (drafts, mut taken) = (self.limits.max_drafts, vec![0; self.limits.cache_groups.len()]);
        let (mut first, mut second) = (Step::default(), Step::default());
        for (sequence, Part { cached, tokens, is_scored, is_adapted }) in (0..).zip(parts) {
            let end = cached + tokens;
            let has_room = (sequence + 1) * u64::from(1 + drafts) <= self.limits.max_step_tokens.into();
            let verifies = drafts > 0 && end == 1 && has_room && 2 + drafts < self.limits.max_sequence_tokens;
            let Some(pages) = self.take_pages(&mut taken, cached, if verifies { 2 + drafts } else { end })
            else {
                break;
            };
            first.admitted.push(Admission {
                sequence,
                tokens: vec![0; end as usize],
                prompt_tokens: end,
                cached_tokens: cached,
                score_from: is_scored.then_some(1),
                sampling: Some(sampling.clone()),
                adapter_slot: (is_adapted && self.limits.adapters.is_some()).then_some(0),
                ..Admission::default()
            });
            first.work.push(Work { sequence, tokens, pages, drafts: 0 });
            second.work.extend(verifies.then(|| Work { sequence, tokens: 1, pages: Vec::new(), drafts }));
        }
        let last =
            Step { released: first.work.iter().map(|work| work.sequence).collect(), ..Step::default() };
        for step in [first, second, last] {
            let tokens = step.work.iter().map(|work| work.tokens + work.drafts).sum();
            let busiest =
                (self.limits.lanes > 0).then_some(Workload { tokens, sequences: step.work.len() as u32 });
            self.executor.step(Step { timeout_ms: self.timeout_ms, busiest, ..step })?;
            (self.advanced)();
        }
        Ok(())
    }

    /// Fresh pages for the positions from `start` to `end`. Earlier ones are only read, so any page will do.
    fn take_pages(&self, taken: &mut [u32], start: u32, end: u32) -> Option<Vec<NewPages>> {
        let groups = (0..).zip(&self.limits.cache_groups).zip(taken);
        let tables = groups.map(|((index, group), taken)| {
            let (first_index, first_page) = (start / group.page_tokens, *taken);
            *taken += (end + group.lookahead_tokens).div_ceil(group.page_tokens) - first_index;
            (*taken <= group.pages).then(|| NewPages {
                group: index,
                first_index,
                pages: (first_page..*taken).collect(),
            })
        });
        tables.collect()
    }
}
