//! Which waiting job is admitted next, and which running one makes room for it.
//!
//! A job's *standing* is its priority, and then how many places its call holds already. The best standing goes
//! first, and among equals the oldest. A job that finds no place or too few pages preempts sequences of a worse
//! standing, if that is enough for it. So a call with many choices has the whole batch only while no other call wants a part of it.
//!
//! A job that has to wait for pages may be passed by shorter ones, but only while a sequence that it found running
//! still runs. After that nothing is admitted until it fits, so it cannot starve.

use std::collections::{HashMap, HashSet, VecDeque};

use pypto_proto::{Admission, Step};

use super::cache::{Tables, Tiers};
use super::fill::Budget;
use super::job::SequenceId;
use super::{Job, RequestId, Scheduler, Sequence};

/// No more calls than this are looked at for a step, so that a long queue does not slow it.
const MOST_CALLS: usize = 4096;

/// A priority, and a number of places that the same call holds. Lower is better.
pub(super) type Standing = (i64, usize);

/// A prompt that others have to be more urgent than, or half as long as, to pass.
#[derive(Clone, Copy)]
pub(super) struct Gate {
    pub priority: i64,
    pub tokens: usize,
}

impl Gate {
    pub fn lets_pass(self, priority: i64, tokens: usize) -> bool {
        priority < self.priority || priority == self.priority && 2 * tokens <= self.tokens
    }
}

impl Scheduler {
    /// The running sequences from the best standing to the worst. A call's oldest counts no places before it.
    pub(super) fn standings(&self) -> Vec<(Standing, SequenceId)> {
        let mut places = HashMap::<_, usize>::new();
        let standing = |(&id, sequence): (&SequenceId, &Sequence)| {
            let held = places.entry(sequence.job.call).or_default();
            *held += 1;
            ((sequence.job.priority, *held - 1), id)
        };
        let mut standings: Vec<_> = self.running.iter().map(standing).collect();
        standings.sort_unstable();
        standings
    }

    pub(super) fn admit_waiting(&mut self, step: &mut Step, budget: &mut Budget) {
        let first_new = SequenceId(self.next_sequence);
        // A call is admitted no more in a step in which it has given up a place or been passed.
        let (mut passed_over, mut blocked) = (HashSet::new(), None);
        while budget.left > 0
            && let Some((standing, id)) = self.next_in_line(budget, blocked, &passed_over)
        {
            let is_crowded = self.running.len() >= self.max_sequences
                || budget.short_of_pages.is_some_and(|other| other <= standing);
            if is_crowded || !self.admit(id, step, budget) {
                // The worker must have heard of a sequence before it is told to release it.
                let worse = self
                    .standings()
                    .into_iter()
                    .rev()
                    .filter(|&(other, id)| other > standing && id < first_new);
                let worse: Vec<_> = worse.map(|(_, id)| id).collect();
                if is_crowded && worse.is_empty() {
                    return;
                }
                let victims = &worse[..self.victims_needed(id, &worse, budget).unwrap_or(0)];
                passed_over.extend(victims.iter().map(|&victim| self.displace(victim, step, budget)));
                if victims.is_empty() || !self.admit(id, step, budget) {
                    let job = self.waiting.get_mut(id).expect("it is still waiting");
                    let since = *job.blocked_since.get_or_insert(first_new);
                    if blocked.is_some() || self.running.keys().next().is_none_or(|&oldest| oldest >= since) {
                        return;
                    }
                    passed_over.insert(job.call);
                    blocked = Some(Gate { priority: job.priority, tokens: job.uncached });
                }
            }
            self.park_for_slots();
        }
    }

    /// The waiting job of the best standing that can pass the step's long prompts and the job that is blocked. One that
    /// has been preempted does not pass the latter, which would only preempt it again.
    fn next_in_line(
        &self,
        budget: &Budget,
        blocked: Option<Gate>,
        passed_over: &HashSet<RequestId>,
    ) -> Option<(Standing, RequestId)> {
        self.waiting.first()?;
        let mut places = HashMap::<_, usize>::new();
        self.running.values().for_each(|sequence| *places.entry(sequence.job.call).or_default() += 1);
        let mut best: Option<(Standing, RequestId)> = None;
        // A suspect is admitted when it is first, and nothing behind it may keep it from getting there.
        for job in
            self.waiting.first_of_each_call().take(MOST_CALLS).take_while(|job| !job.record.is_suspect())
        {
            if best.is_some_and(|(standing, _)| standing <= (job.priority, 0)) {
                break;
            }
            let standing = (job.priority, places.get(&job.call).copied().unwrap_or(0));
            let passes = budget.lets_pass(job.priority, job.uncached)
                && blocked.is_none_or(|gate| gate.lets_pass(job.priority, job.uncached) && job.is_new());
            if passes
                && best.is_none_or(|(best, _)| standing < best)
                && !passed_over.contains(&job.call)
                && self.is_ready(job)
            {
                best = Some((standing, job.id));
            }
        }
        best
    }

    /// A choice waits for the first choice of its prompt to write the pages that they will share.
    pub(super) fn is_ready(&self, job: &Job) -> bool {
        let shareable = self.cache.shareable(job.reusable());
        let is_writing = |other: &Sequence| Some(other.job.id) == job.leader && other.computed < shareable;
        let follows = job.leader.is_some() && job.is_new() && self.running.values().any(is_writing);
        !follows && self.slots.can_seat(job) && !self.must_yield_a_slot(job)
    }

    /// How many of `candidates`, from the first on, must be preempted for the waiting job `id` to be admitted.
    fn victims_needed(&mut self, id: RequestId, candidates: &[SequenceId], budget: &Budget) -> Option<usize> {
        candidates.first()?;
        let job = self.waiting.get_mut(id).expect("it is waiting");
        let reusable = job.reusable();
        let (tables, cached) = self.cache.attach(&mut job.history, reusable);
        let tokens = budget.share(job.pending(cached), self.policy.chunking);
        let others = candidates.iter().map(|id| &self.running[id].tables);
        let needed = self.cache.releases_needed(&tables, cached + tokens, job.len(), others);
        self.cache.release(tables);
        needed.filter(|_| tokens > 0)
    }

    /// Preempts a sequence and takes its work out of `step`. Returns its call.
    fn displace(&mut self, id: SequenceId, step: &mut Step, budget: &mut Budget) -> RequestId {
        budget.left += step
            .work
            .extract_if(.., |work| work.sequence == id.0)
            .map(|work| work.tokens as usize)
            .sum::<usize>();
        let call = self.running[&id].job.call;
        self.preempt(id);
        call
    }

    /// Admits the waiting job `id`, for which there is a place. Returns whether there were tokens and pages for it.
    pub(super) fn admit(&mut self, id: RequestId, step: &mut Step, budget: &mut Budget) -> bool {
        let (chunking, job) = (self.policy.chunking, self.waiting.get_mut(id).expect("it is waiting"));
        let reusable = job.reusable();
        let (mut tables, cached) = self.cache.attach(&mut job.history, reusable);
        let (pending, length) = (job.pending(cached), job.len());
        let tokens = budget.share(pending, chunking);
        if tokens == 0 || !self.cache.reserve(&mut tables, cached + tokens, length) {
            self.cache.release(tables);
            return false;
        }

        let mut job = self.waiting.remove(id).expect("it is waiting");
        self.count_hits(&mut job, &tables, cached);
        let id = SequenceId(self.next_sequence);
        self.next_sequence += 1;
        let adapter_slot = self.slots.seat(&job);
        step.admitted.push(Admission { adapter_slot, ..job.admit(id, cached) });
        let mut sequence = Sequence {
            job,
            tables,
            planned: cached,
            in_flight: VecDeque::new(),
            computed: cached,
            admitted_len: length,
            late_steps: 0,
            rest_steps: 0,
        };
        if !sequence.tables.is_fetching() {
            let tokens = budget.take(id, &sequence, pending, chunking);
            step.work.push(sequence.advance(id, tokens, &mut self.tally));
        }
        self.running.insert(id, sequence);
        true
    }

    fn count_hits(&mut self, job: &mut Job, tables: &Tables, cached: usize) {
        if !job.is_new() || !self.policy.prefix_caching {
            return;
        }
        let on_device = if tables.is_fetching() {
            self.cache.longest_hit(&mut job.history, cached, Tiers::Device)
        } else {
            cached
        };
        self.tally.prefix_queries += job.len() as u64;
        self.tally.prefix_hits += on_device as u64;
        if self.cache.has_host_tier() {
            self.tally.host_queries += (job.len() - on_device) as u64;
            self.tally.host_hits += (cached - on_device) as u64;
        }
    }
}
