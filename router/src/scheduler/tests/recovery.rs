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
