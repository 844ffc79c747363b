//! What the scheduler does when its workers are lost, and how it finds a request that kills them.
//!
//! A fault is a *strike* against each request that was breaking new ground when it came. Getting any
//! further clears a request's strikes. With two it is a *suspect*, and runs alone, with nothing else
//! in flight. If it then kills the workers twice more, nothing else can have been the cause.
//!
//! Replaying known tokens is no strike, but it makes larger steps than the decoding that produced them,
//! and those may be what timed out. So each fault during a replay cuts the next one into smaller chunks.

use std::mem::take;

use pypto_proto::Step;

use super::{Job, Scheduler, Sequence, Tiers, Turn};

const SUSPECT_STRIKES: usize = 2;
const GUILTY_STRIKES: usize = 4;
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

    /// The faults that this request caused, once that is certain.
    pub fn convicted_of(&self) -> Option<&[FaultId]> {
        (self.record.strikes.len() >= GUILTY_STRIKES).then_some(&self.record.strikes)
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

    pub fn take_waiting(&mut self) -> impl Iterator<Item = Job> + use<> {
        take(&mut self.parked).into_values().chain(take(&mut self.waiting).into_values())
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
        let mut budget = self.step_tokens;
        self.continue_running(step, &mut budget, Turn::Suspects);
        let none_running = self.running.values().all(|sequence| !sequence.job.record.is_suspect());
        if none_running {
            self.admit_next(step, &mut budget, true);
        }
    }
}
