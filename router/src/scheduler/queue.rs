//! Jobs that wait their turn. Nothing here looks at them all, so a long queue slows no step and no routing.

use std::collections::{BTreeMap, HashMap};

use super::{Job, RequestId};

/// By priority, and then oldest first.
#[derive(Default)]
pub struct Queue {
    jobs: BTreeMap<(i64, RequestId), Job>,
    priorities: HashMap<RequestId, i64>,
    /// A job's does not change while it waits.
    workload: usize,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.jobs.len()
    }

    /// The sum of [`Job::workload`].
    pub fn workload(&self) -> usize {
        self.workload
    }

    pub fn push(&mut self, job: Job) {
        self.workload += job.workload(0);
        self.priorities.insert(job.id, job.priority);
        self.jobs.insert(job.order(), job);
    }

    pub fn first(&self) -> Option<&Job> {
        self.jobs.values().next()
    }

    pub fn first_mut(&mut self) -> Option<&mut Job> {
        self.jobs.values_mut().next()
    }

    pub fn pop(&mut self) -> Option<Job> {
        self.remove(self.first()?.id)
    }

    pub fn pass_first_to(&mut self, other: &mut Self) {
        self.pop().into_iter().for_each(|job| other.push(job));
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Job> {
        let job = self.jobs.remove(&(self.priorities.remove(&id)?, id))?;
        self.workload -= job.workload(0);
        Some(job)
    }

    pub fn values(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values()
    }

    pub fn into_values(self) -> impl Iterator<Item = Job> {
        self.jobs.into_values()
    }
}
