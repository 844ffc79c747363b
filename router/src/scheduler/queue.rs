//! The queue of waiting jobs.

use std::collections::{BTreeMap, HashMap};

use super::job::QueueOrder;
use super::{Job, RequestId};

/// Jobs in order of priority, and then oldest first. So the jobs of one call lie together.
#[derive(Default)]
pub struct JobQueue {
    jobs: BTreeMap<QueueOrder, Job>,
    orders: HashMap<RequestId, QueueOrder>,
    /// The sum of the jobs' workloads, which do not change while they wait.
    workload: usize,
}

impl JobQueue {
    pub fn len(&self) -> usize {
        self.jobs.len()
    }

    /// Returns the sum of [`Job::workload`].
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

    /// Returns the next job of each call, in order, without looking at the calls' other jobs.
    pub fn first_of_each_call(&self) -> impl Iterator<Item = &Job> {
        std::iter::successors(self.first(), |job| {
            self.jobs.range((job.priority, job.call, RequestId(u64::MAX))..).next().map(|(_, job)| job)
        })
    }

    pub fn get_mut(&mut self, id: RequestId) -> Option<&mut Job> {
        self.jobs.get_mut(self.orders.get(&id)?)
    }

    pub fn move_first_to(&mut self, other: &mut Self) {
        if let Some(id) = self.first().map(|job| job.id) {
            other.push(self.remove(id).expect("the first job is in the queue"));
        }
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
