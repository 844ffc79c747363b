//! Plans a step for a replica. It has a scheduler for each *lane*: most have one, but ranks that share only
//! their experts are a lane each. Lanes step together, and a fault in one takes all of them down.

use std::mem::take;

use pypto_proto::{Step, Workload};

use super::Scheduler;
use super::fill::is_taken;

/// The next step of each lane, or `None` until something changes.
pub fn plan(lanes: &mut [Scheduler]) -> Option<Vec<Step>> {
    let mut steps = vec![Step::default(); lanes.len()];
    lanes.iter_mut().for_each(Scheduler::park_for_slots);
    for (lane, step) in lanes.iter_mut().zip(&mut steps).filter(|(lane, _)| lane.has_suspect()) {
        if lane.steps_in_flight > 0 {
            return None;
        }
        lane.plan_suspect(step);
        if is_taken(step) {
            break;
        }
    }
    let (is_for_a_suspect, mut has_fetched) = (steps.iter().any(is_taken), false);
    for (lane, step) in lanes.iter_mut().zip(&mut steps) {
        if !is_for_a_suspect {
            lane.fill(step);
        }
        has_fetched |= lane.fetch();
        step.copies = lane.cache.take_copies();
        step.released = take(&mut lane.released);
        lane.slots.tell(step);
    }
    // A fetch may end without a copy. The empty step then brings the next plan, in which its sequence runs.
    if !has_fetched && steps.iter().all(|step| *step == Step::default()) {
        return None;
    }
    lanes.iter_mut().for_each(|lane| lane.steps_in_flight += 1);
    if lanes.len() > 1 {
        let most = |measure: fn(&Step) -> u32| steps.iter().map(measure).max().unwrap_or(0);
        let busiest = Workload {
            tokens: most(|step| step.work.iter().map(|work| work.tokens + work.drafts).sum()),
            sequences: most(|step| step.work.len() as u32),
        };
        steps.iter_mut().for_each(|step| step.busiest = Some(busiest));
    }
    Some(steps)
}
