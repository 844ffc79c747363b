//! Which tokens go into a step.
//!
//! There is no prefill or decode phase. A sequence is a count of planned tokens chasing its length, and planning
//! runs ahead of results. A step's token budget goes first to the sequences that need one token, and then to the
//! prompts in order of standing. A *long prompt* is one that does not fit. It is sure of half of what is left, so it
//! cannot starve. Shorter prompts may pass it with the other half, by the same rule, and it gets what they leave.
//!
//! When pages run out, the sequence of the lowest standing goes back to the queue, so the first always advances.
//!
//! A decoding sequence may be allowed *drafts*. They count as planned until the result says how many were
//! right, so planning need not wait for that either. For a worker that cannot mix prompts and generated tokens
//! in a step, the two take turns.

use std::collections::{HashMap, VecDeque};

use pypto_proto::{Step, Work};

use super::admit::{Gate, Standing};
use super::cache::STEP_FETCH_BYTES;
use super::job::SequenceId;
use super::tally::Tally;
use super::{Chunking, Planned, Scheduler, Sequence};

/// The running sequences that a step is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Turn {
    Everyone,
    Prompts,
    Generating,
    Suspects,
}

impl Turn {
    fn includes(self, sequence: &Sequence) -> bool {
        match self {
            _ if sequence.tables.is_fetching() || sequence.rest_steps > 0 => false,
            _ if sequence.job.record.is_suspect() => self == Self::Suspects,
            Self::Everyone => true,
            Self::Prompts => sequence.planned < sequence.admitted_len,
            Self::Generating => sequence.planned >= sequence.admitted_len,
            Self::Suspects => false,
        }
    }
}

/// The tokens of a step that have not been given out yet.
pub(super) struct Budget {
    pub left: usize,
    /// Each has passed those before it.
    long_prompts: Vec<LongPrompt>,
    /// The best standing among the sequences that have been preempted for lack of pages, or are waiting for them.
    pub short_of_pages: Option<Standing>,
}

struct LongPrompt {
    sequence: SequenceId,
    /// How many more tokens it would take in this step.
    wanted: usize,
    gate: Gate,
}

impl Budget {
    pub fn new(tokens: usize) -> Self {
        Self { left: tokens, long_prompts: Vec::new(), short_of_pages: None }
    }

    /// How many of its `pending` tokens a prompt may have. Nothing is taken yet.
    pub fn share(&self, pending: usize, chunking: Chunking) -> usize {
        let is_long = chunking.cut(pending, usize::MAX) > self.left;
        chunking.cut(pending, if is_long { self.left.div_ceil(2) } else { self.left })
    }

    /// Whether a prompt may pass all the long ones.
    pub fn lets_pass(&self, priority: i64, tokens: usize) -> bool {
        self.long_prompts.iter().all(|long| long.gate.lets_pass(priority, tokens))
    }

    /// `sequence` has `pending` tokens, and is given its share of them.
    pub fn take(&mut self, id: SequenceId, sequence: &Sequence, pending: usize, chunking: Chunking) -> usize {
        let (tokens, wanted) = (self.share(pending, chunking), chunking.cut(pending, usize::MAX));
        if tokens < wanted {
            let gate = Gate { priority: sequence.job.priority, tokens: pending };
            self.long_prompts.push(LongPrompt { sequence: id, wanted: wanted - tokens, gate });
        }
        self.left -= tokens;
        tokens
    }
}

impl Scheduler {
    pub(super) fn fill(&mut self, step: &mut Step) {
        for _ in 0..self.turns.len() {
            let (turn, mut budget) = (self.turns[0], Budget::new(self.step_tokens));
            self.turns.rotate_left(1);
            self.continue_running(step, &mut budget, turn);
            if turn != Turn::Generating {
                self.admit_waiting(step, &mut budget);
            }
            self.top_up(step, &mut budget);
            if is_taken(step) {
                self.allow_drafts(step, budget.left);
                break;
            }
        }
    }

    /// Gives the long prompts the tokens that no other has taken, the shortest first.
    pub(super) fn top_up(&mut self, step: &mut Step, budget: &mut Budget) {
        while let Some(LongPrompt { sequence: id, wanted, .. }) = budget.long_prompts.pop() {
            let Some(work) = step.work.iter_mut().find(|work| work.sequence == id.0) else { continue };
            let (sequence, more) = (self.running.get_mut(&id).expect("it has work"), wanted.min(budget.left));
            if self.cache.reserve(&mut sequence.tables, sequence.planned + more, sequence.job.len()) {
                sequence.extend(work, more, &mut self.tally);
                budget.left -= more;
            }
        }
    }

    /// Drafts get only the tokens and pages that nothing else needs.
    fn allow_drafts(&mut self, step: &mut Step, mut budget: usize) {
        for work in &mut step.work {
            let sequence = self.running.get_mut(&SequenceId(work.sequence)).expect("the sequence is running");
            let Sequence { job, tables, planned, in_flight, admitted_len, .. } = sequence;
            let count = job.room(*planned).min(self.max_drafts).min(budget);
            if count > 0 && planned > admitted_len && self.cache.reserve(tables, *planned + count, job.len())
            {
                in_flight.back_mut().expect("it has work").drafts = count;
                (*planned, budget, work.drafts) = (*planned + count, budget - count, count as u32);
                work.pages.extend(tables.take_news());
            }
        }
    }

    /// Gives work to the running sequences whose turn it is.
    pub(super) fn continue_running(&mut self, step: &mut Step, budget: &mut Budget, turn: Turn) {
        let (mut standings, mut without, tokens) = (self.standings(), Vec::new(), budget.left);
        // If the tokens have all gone to a sequence that then finds no pages, they are shared out again without it.
        while let Some(waiting) = self.reserve_shares(standings.clone().into(), &without, step, budget, turn)
            && step.work.is_empty()
        {
            standings.retain(|(_, id)| self.running.contains_key(id));
            (budget.left, budget.long_prompts) = (tokens, Vec::new());
            without.push(waiting);
        }
    }

    /// Returns the sequence that waits for pages, if one does.
    fn reserve_shares(
        &mut self,
        mut order: VecDeque<(Standing, SequenceId)>,
        without: &[SequenceId],
        step: &mut Step,
        budget: &mut Budget,
        turn: Turn,
    ) -> Option<SequenceId> {
        let shares =
            self.share_out(order.iter().map(|&(_, id)| id).filter(|id| !without.contains(id)), budget, turn);
        while let Some(&(_, id)) = order.front() {
            let tokens = shares.get(&id).copied().unwrap_or(0);
            let sequence = self.running.get_mut(&id).expect("the sequence is running");
            if tokens == 0
                || self.cache.reserve(&mut sequence.tables, sequence.planned + tokens, sequence.job.len())
            {
                step.work.extend((tokens > 0).then(|| sequence.advance(id, tokens, &mut self.tally)));
                order.pop_front();
                continue;
            }
            let (worst, last) = order.pop_back().expect("it has a front");
            budget.short_of_pages = Some(worst);
            budget.left += shares.get(&last).unwrap_or(&0);
            // The last itself just waits, keeping what it has for as long as it can.
            if last == id {
                return Some(id);
            }
            self.preempt(last);
        }
        None
    }

    /// `order` has the running sequences by their standing.
    fn share_out(
        &self,
        order: impl Iterator<Item = SequenceId>,
        budget: &mut Budget,
        turn: Turn,
    ) -> HashMap<SequenceId, usize> {
        let included =
            order.map(|id| (id, &self.running[&id])).filter(|(_, sequence)| turn.includes(sequence));
        let pending = included.map(|(id, sequence)| (id, sequence, sequence.job.pending(sequence.planned)));
        let (decoding, mut prompts): (Vec<_>, Vec<_>) = pending.partition(|&(.., pending)| pending <= 1);
        let mut shares = HashMap::new();
        for (id, _, pending) in decoding {
            shares.insert(id, pending.min(budget.left));
            budget.left -= shares[&id];
        }
        prompts.reverse();
        while budget.long_prompts.is_empty()
            && let Some((id, sequence, pending)) = prompts.pop()
        {
            shares.insert(id, budget.take(id, sequence, pending, self.policy.chunking));
        }
        prompts.sort_by_key(|&(id, sequence, pending)| (sequence.job.priority, pending, id));
        for (id, sequence, pending) in prompts {
            if budget.lets_pass(sequence.job.priority, pending) {
                shares.insert(id, budget.take(id, sequence, pending, self.policy.chunking));
            }
        }
        shares
    }

    /// Brings more of their prefixes back from the host tier, for the oldest sequences first.
    /// Returns whether any sequence was fetching.
    pub(super) fn fetch(&mut self) -> bool {
        let mut budget = STEP_FETCH_BYTES;
        let any = self.running.values().any(|sequence| sequence.tables.is_fetching());
        self.running.values_mut().for_each(|sequence| self.cache.fetch(&mut sequence.tables, &mut budget));
        any
    }
}

/// Whether a turn has had `step`. One that only admits counts too: were the next turn to preempt that sequence,
/// the worker would be told to release it before it had been admitted.
pub(super) fn is_taken(step: &Step) -> bool {
    !step.work.is_empty() || !step.admitted.is_empty()
}

impl Sequence {
    pub(super) fn advance(&mut self, id: SequenceId, tokens: usize, tally: &mut Tally) -> Work {
        self.in_flight.push_back(Planned { tokens: 0, drafts: 0 });
        let mut work = Work { sequence: id.0, ..Work::default() };
        self.extend(&mut work, tokens, tally);
        work
    }

    /// Adds tokens to its `work` in the step that is being planned.
    fn extend(&mut self, work: &mut Work, tokens: usize, tally: &mut Tally) {
        tally.prefilled += tokens.min(self.admitted_len.saturating_sub(self.planned)) as u64;
        self.planned += tokens;
        self.in_flight.back_mut().expect("it has work").tokens += tokens;
        work.tokens += tokens as u32;
        work.pages.extend(self.tables.take_news());
    }
}
