//! Jobs that wait their turn.

use std::collections::{BTreeMap, HashMap};

use super::job::Order;
use super::{Job, RequestId};

/// The jobs are in order of priority, and then oldest first. So those of one call lie together.
#[derive(Default)]
pub struct Queue {
    jobs: BTreeMap<Order, Job>,
    orders: HashMap<RequestId, Order>,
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
        self.orders.insert(job.id, job.order());
        self.jobs.insert(job.order(), job);
    }

    pub fn first(&self) -> Option<&Job> {
        self.jobs.values().next()
    }

    /// The next job of each call, in order. It does not look at their other jobs.
    pub fn first_of_each_call(&self) -> impl Iterator<Item = &Job> {
        std::iter::successors(self.first(), |job| {
            self.jobs.range((job.priority, job.call, RequestId(u64::MAX))..).next().map(|(_, job)| job)
        })
    }

    pub fn get_mut(&mut self, id: RequestId) -> Option<&mut Job> {
        self.jobs.get_mut(self.orders.get(&id)?)
    }

    pub fn pass_first_to(&mut self, other: &mut Self) {
        let first = self.first().map(|job| job.id);
        first.and_then(|id| self.remove(id)).into_iter().for_each(|job| other.push(job));
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Job> {
        let job = self.jobs.remove(&self.orders.remove(&id)?)?;
        self.workload -= job.workload(0);
        Some(job)
    }

    pub fn values(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values()
    }
}
