//! Decides what each step computes. It is a pure state machine: requests and results go in, steps
//! and updates come out.
//!
//! This file has its state, and what comes in. `fill` makes one lane's step, `admit` decides who joins it, and
//! `lanes` makes the steps of a replica.

mod adapters;
mod admit;
mod cache;
mod fill;
mod job;
mod lanes;
mod pool;
mod prefix;
mod queue;
mod recovery;
mod tally;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;

use pypto_proto::{Description, StepResult};

use self::adapters::Slots;
pub use self::adapters::{Adapter, AdaptersInUse};
use self::cache::{Cache, Tables, Tiers};
use self::fill::Turn;
use self::job::SequenceId;
pub use self::job::{End, Job, Request, RequestId, Update};
pub use self::lanes::plan;
use self::queue::Queue;
pub use self::recovery::FaultId;
use self::tally::Tally;

/// The longest that a sequence with a slow grammar is left out.
const MOST_REST_STEPS: usize = 16;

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

/// What a reset of the prefix cache takes with it.
#[derive(Clone, Copy, Debug)]
pub struct Reset {
    /// Their tokens are computed again.
    pub running: bool,
    pub host_tier: bool,
}

struct Sequence {
    job: Job,
    tables: Tables,
    /// Tokens in the steps planned so far, including those that are still running.
    planned: usize,
    /// The work of each running step, oldest first.
    in_flight: VecDeque<Planned>,
    computed: usize,
    /// How long it was when admitted. Up to there, computing is prefill.
    admitted_len: usize,
    /// How many steps in a row it has sat out, because its grammar's mask was late.
    late_steps: usize,
    /// It is left out of this many more steps, which would only run its last token again.
    rest_steps: usize,
}

#[derive(Clone, Copy)]
struct Planned {
    tokens: usize,
    drafts: usize,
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

    pub fn enqueue(&mut self, mut job: Job) {
        // Sequence ids mean nothing in another lane.
        job.blocked_since = None;
        self.requeue(job);
    }

    fn requeue(&mut self, mut job: Job) {
        let reusable = job.reusable();
        job.uncached = job.len() - self.cache.longest_hit(&mut job.history, reusable, Tiers::Both);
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
            let Planned { tokens, drafts } = sequence.in_flight.pop_front().expect("a result has its work");
            let computed = result.computed_tokens as usize;
            let advanced = computed - std::mem::replace(&mut sequence.computed, computed);
            sequence.planned -= tokens + drafts - advanced;
            sequence.late_steps = if advanced < tokens { sequence.late_steps + 1 } else { 0 };
            sequence.rest_steps = sequence.late_steps.min(MOST_REST_STEPS);
            self.tally.count_drafts(result.drafted as usize, result.sampled.len().saturating_sub(1));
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
        // With no step in flight, nothing else would bring the next plan.
        let passed = if self.steps_in_flight == 0 { usize::MAX } else { 1 };
        self.running
            .values_mut()
            .for_each(|sequence| sequence.rest_steps = sequence.rest_steps.saturating_sub(passed));
        updates
    }

    fn preempt(&mut self, id: SequenceId) {
        let job = self.retire(id);
        self.requeue(job);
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
