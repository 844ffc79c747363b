//! Finds a machine on which every request fails although no rank does, as when a card computes only NaN.
//!
//! One client can send such requests to a sound machine too. So a run of failures only queues a request of the
//! engine's own, and the machine is blamed if that fails as well.

use pypto_proto::Sampling;

use crate::scheduler::{End, Request, RequestId, Scheduler, Update};

const FAILURES_BEFORE_PROBE: usize = 8;
/// No client's request has this id.
const PROBE: RequestId = RequestId(u64::MAX - 1);

/// The requests that have failed in one lane since its last good token.
#[derive(Clone, Default)]
pub struct Failures(usize);

impl Failures {
    /// Takes note of a step's `updates`. Returns whether the machine is to blame.
    pub fn observe(&mut self, updates: &[Update], lane: &mut Scheduler) -> bool {
        for update in updates {
            match &update.end {
                Some(End::Failed(_)) if update.request == PROBE => return true,
                Some(end) if end.is_its_own_fault() => {}
                Some(End::Failed(_)) => {
                    self.0 += 1;
                    if self.0 == FAILURES_BEFORE_PROBE {
                        lane.enqueue(lane.job(PROBE, probe()));
                    }
                }
                _ => self.reset(lane),
            }
        }
        false
    }

    /// The probe is withdrawn too, since it means nothing in another lane or to other workers.
    pub fn reset(&mut self, lane: &mut Scheduler) {
        if std::mem::take(&mut self.0) >= FAILURES_BEFORE_PROBE {
            lane.abort(PROBE);
        }
    }
}

fn probe() -> Request {
    Request {
        name: String::new(),
        prompt: vec![1],
        max_tokens: 1,
        sampling: Sampling::greedy(),
        score_prompt: false,
        cache_salt: None,
        adapter: None,
        priority: i64::MIN,
        choice: 0,
        index_in_call: 0,
    }
}
