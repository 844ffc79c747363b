use super::{Rig, group, request};
use crate::scheduler::{Chunking, FaultId, Policy};

fn rig(pages: u32) -> Rig {
    Rig::new(vec![group(4, pages, None)], 4, 16, Policy { prefix_caching: true, chunking: Chunking::UpTo(6) })
}

#[test]
fn a_request_that_kills_the_workers_is_convicted_alone() {
    for (poison, pages) in (0..6).flat_map(|poison| [(poison, 8), (poison, 100)]) {
        let mut rig = rig(pages);
        for client in 0..6 {
            let mut request = request(client..client + 9, 20);
            request.name = if client == poison { "poison".into() } else { String::new() };
            rig.add(request);
        }
        let (mut faults, mut convicted) = (0, Vec::new());
        // The workers die whenever the poison's thirteenth token is run.
        while convicted.is_empty() {
            while rig.in_flight.len() < 2 && rig.plan().is_some() {}
            if rig.worker.reaches(&rig.in_flight[0], "poison", 13) {
                faults += 1;
                convicted = rig.crash(FaultId(faults));
            } else {
                rig.settle();
            }
            assert!(faults < 10);
        }
        assert_eq!(convicted, [poison as usize]);
        rig.finish();
    }
}

#[test]
fn an_accused_request_stays_in_its_lane_until_the_workers_fail_without_it() {
    let mut rig = rig(100);
    rig.add(request(0..30, 40));
    for fault in 0..3 {
        rig.plan();
        assert!(rig.crash(FaultId(fault)).is_empty());
    }
    rig.plan();
    rig.scheduler.recover(FaultId(3));
    assert!(rig.scheduler.has_accused() && rig.scheduler.take_movable().is_empty());
    rig.scheduler.release_accused();
    assert_eq!(Vec::from_iter(rig.scheduler.suspected_faults()), [0, 1, 2].map(FaultId));
    assert!(rig.crash(FaultId(4)).is_empty());
    rig.finish();
}

#[test]
fn faults_during_replay_or_between_tokens_convict_nobody() {
    let mut rig = rig(100);
    rig.add(request(0..30, 40));
    for fault in 0..30 {
        // Most faults strike the replay, and every fifth comes after a new token.
        let before = rig.clients[0].answer.tokens.len();
        while fault % 5 == 0 && rig.clients[0].answer.tokens.len() == before {
            rig.plan();
            rig.settle();
        }
        rig.plan();
        assert!(rig.crash(FaultId(fault)).is_empty());
    }
    rig.finish();
}

#[test]
fn a_replay_whose_steps_are_too_long_is_cut_finer_and_keeps_its_seed() {
    let policy = Policy { prefix_caching: true, chunking: Chunking::UpTo(usize::MAX) };
    let mut rig = Rig::new(vec![group(64, 10, None)], 4, 128, policy);
    let mut request = request(0..1, 310);
    request.sampling.seed = 77;
    rig.add(request);
    while rig.clients[0].answer.tokens.len() < 300 {
        rig.plan();
        rig.settle();
    }
    for (fault, chunk) in [(1, 128), (2, 16)] {
        assert!(rig.crash(FaultId(fault)).is_empty());
        assert_eq!(rig.plan().unwrap(), [chunk]);
        assert_eq!(rig.in_flight[0].admitted[0].sampling.as_ref().unwrap().seed, 77);
    }
    rig.finish();
}
