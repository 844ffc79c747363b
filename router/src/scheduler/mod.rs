//! Decides what each step computes. It is a pure state machine: requests and results go in, steps
//! and updates come out.
//!
//! There is no prefill or decode phase. A sequence is a count of planned tokens chasing its length,
//! and a step shares a token budget among sequences, by priority and then oldest first. Planning runs
//! ahead of results. When pages run out the last in that order goes back to the queue, so the first
//! always advances.
//!
//! A decoding sequence may be allowed *drafts*. They count as planned until the result says how many were
//! right, so planning need not wait for that either. For a worker that cannot mix prompts and generated tokens
//! in a step, the two take turns.

mod adapters;
mod cache;
mod job;
mod lanes;
mod pool;
mod prefix;
mod queue;
mod recovery;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;

use pypto_proto::{Admission, Description, Step, StepResult, Work};

use self::adapters::Slots;
pub use self::adapters::{Adapter, AdaptersInUse};
use self::cache::{Cache, STEP_FETCH_BYTES, Tables, Tiers};
use self::job::SequenceId;
pub use self::job::{End, Job, Request, RequestId, Update};
pub use self::lanes::plan;
use self::queue::Queue;
pub use self::recovery::FaultId;

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub prefix_caching: bool,
    pub chunking: Chunking,
}

/// How much of a prompt goes into one step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Chunking {
    /// As much as fits, up to this many tokens.
    UpTo(usize),
    Whole,
}

impl Chunking {
    fn cut(self, pending: usize, budget: usize) -> usize {
        match self {
            Self::UpTo(most) => pending.min(most).min(budget),
            Self::Whole if pending <= budget => pending,
            Self::Whole => 0,
        }
    }
}

/// What has happened since it was last taken. The counts are in tokens, except for preemptions and drafts.
#[derive(Debug, Default)]
pub struct Tally {
    pub prefix_queries: u64,
    pub prefix_hits: u64,
    /// Of those that the device did not have.
    pub host_queries: u64,
    pub host_hits: u64,
    pub prefilled: u64,
    pub preemptions: u64,
    /// Runs of guesses.
    pub drafts: u64,
    pub drafted: u64,
    /// By place in the run.
    pub accepted: Vec<u64>,
}

impl Tally {
    fn count_drafts(&mut self, drafted: usize, accepted: usize) {
        self.drafts += u64::from(drafted > 0);
        self.drafted += drafted as u64;
        self.accepted.resize(self.accepted.len().max(accepted), 0);
        self.accepted[..accepted].iter_mut().for_each(|count| *count += 1);
    }
}

/// What a reset of the prefix cache takes with it.
#[derive(Clone, Copy, Debug)]
pub struct Reset {
    /// Their tokens are computed again.
    pub running: bool,
    pub host_tier: bool,
}

/// The running sequences that a step is for.
#[derive(Clone, Copy, PartialEq)]
enum Turn {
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

struct Sequence {
    job: Job,
    tables: Tables,
    /// Tokens in the steps planned so far, including those that are still running.
    planned: usize,
    /// The drafts that each running step allows, oldest first.
    drafts: VecDeque<usize>,
    computed: usize,
    /// How long it was when admitted. Up to there, computing is prefill.
    admitted_len: usize,
}

pub struct Scheduler {
    policy: Policy,
    max_sequences: usize,
    step_tokens: usize,
    max_drafts: usize,
    /// The one that has waited longest comes first.
    turns: Vec<Turn>,
    cache: Cache,
    slots: Slots,
    waiting: Queue,
    /// Out of the queue's way until there is a slot for their adapters.
    parked: Queue,
    running: BTreeMap<SequenceId, Sequence>,
    next_sequence: u64,
    steps_in_flight: usize,
    /// Sequences that the worker has yet to be told to forget.
    released: Vec<u64>,
    tally: Tally,
}

impl Scheduler {
    pub fn new(worker: &Description, policy: Policy) -> Self {
        Self {
            policy,
            max_sequences: worker.max_sequences as usize,
            step_tokens: worker.max_step_tokens as usize,
            max_drafts: worker.max_drafts as usize,
            turns: if worker.unmixed_steps {
                vec![Turn::Prompts, Turn::Generating]
            } else {
                vec![Turn::Everyone]
            },
            cache: Cache::new(worker, policy.prefix_caching),
            slots: Slots::new(worker.adapters.as_ref().map_or(0, |adapters| adapters.slots as usize)),
            waiting: Queue::default(),
            parked: Queue::default(),
            running: BTreeMap::new(),
            next_sequence: 0,
            steps_in_flight: 0,
            released: Vec::new(),
            tally: Tally::default(),
        }
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len() + self.parked.len()
    }

    fn queued(&self) -> impl Iterator<Item = &Job> {
        self.parked.values().chain(self.waiting.values())
    }

    pub fn cache_usage(&self) -> f64 {
        self.cache.usage()
    }

    pub fn take_tally(&mut self) -> Tally {
        take(&mut self.tally)
    }

    pub fn steps_in_flight(&self) -> usize {
        self.steps_in_flight
    }

    /// A job can be queued on any scheduler whose cache groups have the same page sizes.
    pub fn job(&self, id: RequestId, request: Request) -> Job {
        Job::new(id, request, &self.cache)
    }

    pub fn enqueue(&mut self, job: Job) {
        self.waiting.push(job);
    }

    /// The tokens that are pending here, and those that `job` would add.
    pub fn cost(&self, job: &mut Job) -> usize {
        let running = self.running.values().map(|sequence| sequence.job.workload(sequence.planned));
        let pending = running.sum::<usize>() + self.waiting.workload() + self.parked.workload();
        let reusable = job.reusable();
        let cached = self.cache.longest_hit(&mut job.history, reusable, Tiers::Both);
        pending + job.workload(cached)
    }

    /// Forgets a request and frees its pages.
    pub fn abort(&mut self, id: RequestId) -> Option<Job> {
        self.waiting.remove(id).or_else(|| self.parked.remove(id)).or_else(|| {
            let (&sequence, _) = self.running.iter().find(|(_, sequence)| sequence.job.id == id)?;
            Some(self.retire(sequence))
        })
    }

    pub fn reset_prefix_cache(&mut self, reset: Reset) {
        while let Some((&id, _)) = self.running.last_key_value().filter(|_| reset.running) {
            self.preempt(id);
        }
        self.cache.forget_prefixes(if reset.host_tier { Tiers::Both } else { Tiers::Device });
    }

    /// Takes the results of the oldest running step.
    pub fn settle(&mut self, step: StepResult) -> Vec<Update> {
        self.steps_in_flight -= 1;
        let mut updates = Vec::with_capacity(step.results.len());
        for result in step.results {
            let id = SequenceId(result.sequence);
            // An unknown sequence ended, was aborted or was preempted after the step was planned.
            let Some(sequence) = self.running.get_mut(&id) else { continue };
            let (allowed, accepted) = (sequence.drafts.pop_front(), result.sampled.len().saturating_sub(1));
            sequence.planned -= allowed.expect("a result has its work") - accepted;
            sequence.computed = result.computed_tokens as usize;
            self.tally.count_drafts(result.drafted as usize, accepted);
            let (failed, update) = (result.error.is_some(), sequence.job.absorb(result));
            if !failed {
                self.cache.commit(&mut sequence.tables, &mut sequence.job.history, sequence.computed);
            }
            if let Some(update) = update {
                if update.end.is_some() {
                    self.retire(id);
                }
                updates.push(update);
            }
        }
        updates
    }

    fn fill(&mut self, step: &mut Step) {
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
    fn continue_running(&mut self, step: &mut Step, budget: &mut usize, turn: Turn) -> bool {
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
    fn admit_next(&mut self, step: &mut Step, budget: &mut usize, suspect: bool) -> bool {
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
    fn fetch(&mut self) {
        let mut budget = STEP_FETCH_BYTES;
        self.running.values_mut().for_each(|sequence| self.cache.fetch(&mut sequence.tables, &mut budget));
    }

    fn preempt(&mut self, id: SequenceId) {
        let job = self.retire(id);
        self.enqueue(job);
        self.tally.preemptions += 1;
    }

    fn retire(&mut self, id: SequenceId) -> Job {
        let sequence = self.running.remove(&id).expect("the sequence is running");
        self.cache.release(sequence.tables);
        self.slots.release(&sequence.job);
        self.released.push(id.0);
        sequence.job
    }
}

/// Whether a turn has had `step`. One that only admits counts too: were the next turn to preempt that sequence,
/// the worker would be told to release it before it had been admitted.
fn is_taken(step: &Step) -> bool {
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
