use pypto_proto::{Description, Workload};

use super::{group, request};
use crate::scheduler::{Chunking, FaultId, Policy, RequestId, Scheduler, plan};

/// Each lane has prompts of these lengths.
fn lanes(prompts: [&[u32]; 3]) -> [Scheduler; 3] {
    let cache_groups = vec![group(4, 100, None)];
    let limits =
        Description { cache_groups, max_sequences: 8, max_step_tokens: 10, ..Description::default() };
    prompts.map(|lengths| {
        let mut lane = Scheduler::new(&limits, Policy { prefix_caching: false, chunking: Chunking::Whole });
        (0..).zip(lengths).for_each(|(id, &len)| lane.enqueue(lane.job(RequestId(id), request(0..len, 1))));
        lane
    })
}

#[test]
fn an_idle_lane_steps_along_and_all_learn_the_largest_load() {
    let mut lanes = lanes([&[2, 3], &[], &[9]]);
    let steps = plan(&mut lanes).unwrap();
    assert_eq!(Vec::from_iter(steps.iter().map(|step| step.work.len())), [2, 0, 1]);
    assert!(steps.iter().all(|step| step.busiest == Some(Workload { tokens: 9, sequences: 2 })));
    assert_eq!(lanes.each_ref().map(Scheduler::steps_in_flight), [1; 3]);
    assert_eq!(plan(&mut lanes), None);
}

#[test]
fn a_suspect_runs_alone_among_all_lanes() {
    let mut lanes = lanes([&[], &[3], &[4]]);
    for fault in 0..2 {
        plan(&mut lanes).unwrap();
        lanes.iter_mut().for_each(|lane| lane.recover(FaultId(fault)));
    }
    lanes[0].enqueue(lanes[0].job(RequestId(7), request(0..2, 1)));
    assert_eq!(Vec::from_iter(plan(&mut lanes).unwrap().iter().map(|step| step.work.len())), [0, 1, 0]);
    assert_eq!(plan(&mut lanes), None);
}
