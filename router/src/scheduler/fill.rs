//! Which tokens go into a step.
//!
//! There is no prefill or decode phase. A sequence is a count of planned tokens chasing its length,
//! and a step shares a token budget among sequences, by priority and then oldest first. Planning runs
//! ahead of results. When pages run out the last in that order goes back to the queue, so the first
//! always advances.
//!
//! A decoding sequence may be allowed *drafts*. They count as planned until the result says how many were
//! right, so planning need not wait for that either. For a worker that cannot mix prompts and generated tokens
//! in a step, the two take turns.

use std::collections::VecDeque;

use pypto_proto::{Admission, Step, Work};

use super::cache::{STEP_FETCH_BYTES, Tiers};
use super::job::SequenceId;
use super::tally::Tally;
use super::{Scheduler, Sequence};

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
            _ if sequence.tables.is_fetching() => false,
            _ if sequence.job.record.is_suspect() => self == Self::Suspects,
            Self::Everyone => true,
            Self::Prompts => sequence.planned < sequence.admitted_len,
            Self::Generating => sequence.planned >= sequence.admitted_len,
            Self::Suspects => false,
        }
    }
}

impl Scheduler {
    pub(super) fn fill(&mut self, step: &mut Step) {
        for _ in 0..self.turns.len() {
            let (turn, mut budget) = (self.turns[0], self.step_tokens);
            self.turns.rotate_left(1);
            let admits = self.continue_running(step, &mut budget, turn) && turn != Turn::Generating;
            while admits && self.admit_next(step, &mut budget, false) {}
            if is_taken(step) {
                self.allow_drafts(step, budget);
                break;
            }
        }
    }

    /// Drafts get only the tokens and pages that nothing else needs.
    fn allow_drafts(&mut self, step: &mut Step, mut budget: usize) {
        for work in &mut step.work {
            let sequence = self.running.get_mut(&SequenceId(work.sequence)).expect("the sequence is running");
            let Sequence { job, tables, planned, drafts, admitted_len, .. } = sequence;
            let count = job.room(*planned).min(self.max_drafts).min(budget);
            if count > 0 && planned > admitted_len && self.cache.reserve(tables, *planned + count, job.len())
            {
                *drafts.back_mut().expect("it has work") = count;
                (*planned, budget, work.drafts) = (*planned + count, budget - count, count as u32);
                work.pages.extend(tables.take_news());
            }
        }
    }

    /// Returns whether each sequence whose turn it is got its pages without preempting.
    pub(super) fn continue_running(&mut self, step: &mut Step, budget: &mut usize, turn: Turn) -> bool {
        let mut pages_to_spare = true;
        let mut order: VecDeque<_> =
            self.running.iter().map(|(&id, sequence)| (sequence.job.priority, id)).collect();
        order.make_contiguous().sort_unstable();
        while let Some((priority, id)) = order.pop_front() {
            let sequence = self.running.get_mut(&id).expect("the sequence is running");
            let tokens = self.policy.chunking.cut(sequence.job.pending(sequence.planned), *budget);
            if tokens == 0 || !turn.includes(sequence) {
                continue;
            }
            if self.cache.reserve(&mut sequence.tables, sequence.planned + tokens, sequence.job.len()) {
                step.work.push(sequence.advance(id, tokens, &mut self.tally));
                *budget -= tokens;
            } else {
                pages_to_spare = false;
                // The last itself just waits, keeping what it has for as long as it can.
                let Some((_, last)) = order.pop_back() else { break };
                order.push_front((priority, id));
                self.preempt(last);
            }
        }
        pages_to_spare
    }

    /// Admits the head of the queue if it fits. Nothing overtakes it, so a long prompt cannot starve.
    pub(super) fn admit_next(&mut self, step: &mut Step, budget: &mut usize, suspect: bool) -> bool {
        let has_room = *budget > 0 && self.running.len() < self.max_sequences;
        let head = self.waiting.first_mut().filter(|job| has_room && job.record.is_suspect() == suspect);
        let Some(job) = head else { return false };
        let reusable = job.reusable();
        let shareable = self.cache.shareable(reusable);
        let is_writing_its_pages =
            |other: &Sequence| Some(other.job.id) == job.leader && other.computed < shareable && job.is_new();
        if self.running.values().any(is_writing_its_pages) || !self.slots.can_seat(job) {
            return false;
        }
        let (mut tables, cached) = self.cache.attach(&mut job.history, reusable);
        let tokens = self.policy.chunking.cut(job.pending(cached), *budget);
        if tokens == 0 || !self.cache.reserve(&mut tables, cached + tokens, job.len()) {
            self.cache.release(tables);
            return false;
        }

        let mut job = self.waiting.pop().expect("it is the head");
        if job.is_new() && self.policy.prefix_caching {
            let is_all = !tables.is_fetching();
            let on_device =
                if is_all { cached } else { self.cache.longest_hit(&mut job.history, cached, Tiers::Device) };
            self.tally.prefix_queries += job.len() as u64;
            self.tally.prefix_hits += on_device as u64;
            if self.cache.has_host_tier() {
                self.tally.host_queries += (job.len() - on_device) as u64;
                self.tally.host_hits += (cached - on_device) as u64;
            }
        }
        let id = SequenceId(self.next_sequence);
        self.next_sequence += 1;
        let adapter_slot = self.slots.seat(&job);
        step.admitted.push(Admission { adapter_slot, ..job.admit(id, cached) });
        let (admitted_len, drafts) = (job.len(), VecDeque::new());
        let mut sequence = Sequence { job, tables, planned: cached, drafts, computed: cached, admitted_len };
        if !sequence.tables.is_fetching() {
            step.work.push(sequence.advance(id, tokens, &mut self.tally));
            *budget -= tokens;
        }
        self.running.insert(id, sequence);
        self.park_for_slots();
        true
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
    fn advance(&mut self, id: SequenceId, tokens: usize, tally: &mut Tally) -> Work {
        tally.prefilled += tokens.min(self.admitted_len.saturating_sub(self.planned)) as u64;
        self.planned += tokens;
        self.drafts.push_back(0);
        Work { sequence: id.0, tokens: tokens as u32, drafts: 0, pages: self.tables.take_news() }
    }
}
