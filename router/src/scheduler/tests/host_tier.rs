//! Prefixes that leave the device and come back.

use pypto_proto::CacheGroup;

use super::{Rig, group, request};
use crate::scheduler::cache::STEP_FETCH_BYTES;
use crate::scheduler::{Chunking, Policy, Reset};

/// The first 40 tokens of `0..41` are on the host alone. A step fetches two pages.
fn after_an_eviction() -> Rig {
    let group = CacheGroup { host_pages: 40, page_bytes: STEP_FETCH_BYTES / 2, ..group(4, 20, None) };
    let mut rig =
        Rig::new(vec![group], 4, 100, Policy { prefix_caching: true, chunking: Chunking::UpTo(100) });
    for prompt in [0..41, 100..180] {
        rig.add(request(prompt, 1));
        rig.finish();
    }
    rig.scheduler.take_tally();
    rig
}

#[test]
fn others_decode_in_every_step_while_a_prefix_is_fetched() {
    let mut rig = after_an_eviction();
    rig.add(request([7], 20));
    rig.add(request(0..41, 1));
    let mut fetching_steps = 0;
    while rig.plan().unwrap() == [1] {
        fetching_steps += 1;
        rig.settle();
    }
    assert!((5..=10).contains(&fetching_steps), "{fetching_steps}");
    rig.finish();
    let tally = rig.scheduler.take_tally();
    assert_eq!((rig.clients[3].cached_tokens, tally.prefix_hits, tally.host_hits), (40, 0, 40));
}

#[test]
fn a_reset_may_spare_the_host_tier() {
    for (host_tier, cached) in [(false, 40), (true, 0)] {
        let mut rig = after_an_eviction();
        rig.scheduler.reset_prefix_cache(Reset { running: false, host_tier });
        rig.add(request(0..41, 1));
        rig.finish();
        assert_eq!(rig.clients[2].cached_tokens, cached);
    }
}
