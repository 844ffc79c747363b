//! What the scheduler does when its workers are lost, and how it finds a request that kills them.
//!
//! A fault is a *strike* against each request that was breaking new ground when it came. Getting any
//! further clears a request's strikes. With two it is a *suspect*, and runs alone, with nothing else
//! in flight. After two more it is *accused*: either it or the machine is the cause. It then waits in its
//! lane until the engine knows which.
//!
//! Replaying known tokens is no strike, but it makes larger steps than the decoding that produced them,
//! and those may be what timed out. So each fault during a replay cuts the next one into smaller chunks.

use pypto_proto::Step;

use super::fill::Budget;
use super::{Job, Scheduler, Sequence, Tiers, Turn};

const SUSPECT_STRIKES: usize = 2;
const ACCUSED_STRIKES: usize = 4;
const LEAST_REPLAY_CHUNK: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FaultId(pub u64);

/// A request's record with the workers.
#[derive(Default)]
pub struct Record {
    /// The most tokens that have ever been computed for it.
    furthest: usize,
    strikes: Vec<FaultId>,
    replay_chunk: Option<usize>,
}

impl Record {
    pub fn reached(&mut self, computed: usize) {
        if computed > self.furthest {
            *self = Self { furthest: computed, ..Self::default() };
        }
    }

    /// The most tokens that a step may take from position `planned` on.
    pub fn chunk_limit(&self, planned: usize) -> usize {
        self.replay_chunk
            .filter(|_| planned < self.furthest)
            .map_or(usize::MAX, |chunk| chunk.min(self.furthest - planned))
    }

    pub fn is_suspect(&self) -> bool {
        self.strikes.len() >= SUSPECT_STRIKES
    }
}

impl Job {
    /// The faults that this request may turn out to have caused.
    pub fn suspected_of(&self) -> &[FaultId] {
        if self.record.is_suspect() { &self.record.strikes } else { &[] }
    }

    fn is_accused(&self) -> bool {
        self.record.strikes.len() >= ACCUSED_STRIKES
    }
}

impl Scheduler {
    /// The workers are gone, with their cache and the steps in flight. Every request waits again.
    pub fn recover(&mut self, fault: FaultId) {
        while let Some((&id, sequence)) = self.running.last_key_value() {
            let Sequence { planned, computed, .. } = *sequence;
            let mut job = self.retire(id);
            if planned > job.record.furthest.max(computed) {
                job.record.strikes.push(fault);
            }
            if computed < planned.min(job.record.furthest) {
                job.record.replay_chunk = Some(LEAST_REPLAY_CHUNK.max((planned - computed) / 8));
            }
            self.enqueue(job);
        }
        self.forget_workers();
    }

    /// Forgets all that the workers held, and the steps in flight. No sequence is running.
    pub fn forget_workers(&mut self) {
        self.cache.forget_prefixes(Tiers::Both);
        self.slots.clear();
        self.released.clear();
        self.steps_in_flight = 0;
    }

    /// Has the running requests wait again, so that they can leave a frozen worker. Those with strikes stay, since
    /// they may have frozen it.
    pub fn requeue_running(&mut self) {
        let clean = self.running.iter().filter(|(_, sequence)| sequence.job.record.strikes.is_empty());
        for id in Vec::from_iter(clean.map(|(&id, _)| id)) {
            let job = self.retire(id);
            self.enqueue(job);
        }
    }

    /// Takes the waiting requests that may go to another lane.
    pub fn take_movable(&mut self) -> Vec<Job> {
        self.take_queued(|job| !job.is_accused())
    }

    pub fn has_accused(&self) -> bool {
        self.queued().any(Job::is_accused)
    }

    pub fn take_accused(&mut self) -> Vec<Job> {
        self.take_queued(Job::is_accused)
    }

    /// The workers have failed without the accused requests, so their last fault is not held against those.
    pub fn release_accused(&mut self) {
        for mut job in self.take_accused() {
            job.record.strikes.pop();
            self.enqueue(job);
        }
    }

    fn take_queued(&mut self, is_wanted: impl Fn(&Job) -> bool) -> Vec<Job> {
        let ids: Vec<_> = self.queued().filter(|job| is_wanted(job)).map(|job| job.id).collect();
        ids.into_iter().filter_map(|id| self.abort(id)).collect()
    }

    pub fn suspected_faults(&self) -> impl Iterator<Item = FaultId> {
        let jobs = self.running.values().map(|sequence| &sequence.job).chain(self.queued());
        jobs.flat_map(Job::suspected_of).copied()
    }

    /// Whether a suspect is running, or next in the queue.
    pub(super) fn has_suspect(&self) -> bool {
        let next = self.waiting.first();
        self.running.values().map(|sequence| &sequence.job).chain(next).any(|job| job.record.is_suspect())
    }

    /// Gives `step` to one suspect, if one can run.
    pub(super) fn plan_suspect(&mut self, step: &mut Step) {
        let mut budget = Budget::new(self.step_tokens);
        self.continue_running(step, &mut budget, Turn::Suspects);
        let none_running = self.running.values().all(|sequence| !sequence.job.record.is_suspect());
        let next = self.waiting.first().filter(|job| job.record.is_suspect() && self.is_ready(job));
        if let Some(id) =
            next.map(|job| job.id).filter(|_| none_running && self.running.len() < self.max_sequences)
        {
            // If it does not fit, it waits for the next plan.
            self.admit(id, step, &mut budget);
        }
        self.top_up(step, &mut budget);
    }
}
