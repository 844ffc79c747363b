//! Who gets an adapter slot, and when.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use pypto_proto::Description;

use super::{Rig, adapter, group, request, slots};
use crate::scheduler::{Adapter, Chunking, Policy, Request};

fn rig(count: u32) -> Rig {
    let (cache_groups, adapters) = (vec![group(4, 200, None)], slots(count));
    let limits = Description {
        cache_groups,
        adapters,
        max_sequences: 8,
        max_step_tokens: 64,
        ..Description::default()
    };
    Rig::of(limits, Policy { prefix_caching: true, chunking: Chunking::UpTo(64) })
}

fn with(adapter: &Arc<Adapter>, max_tokens: usize) -> Request {
    Request { adapter: Some(Arc::clone(adapter)), ..request(0..9, max_tokens) }
}

/// Runs each alone, and returns the adapters that have slots afterwards.
fn seated_after(rig: &mut Rig, adapters: &[&Arc<Adapter>]) -> Vec<u64> {
    for adapter in adapters {
        rig.add(with(adapter, 1));
        rig.finish();
    }
    let mut seated: Vec<_> = rig.worker.seated.values().copied().collect();
    seated.sort_unstable();
    seated
}

#[test]
fn the_least_recently_used_unpinned_adapter_gives_way() {
    let (mut rig, [a, b, c]) = (rig(2), [0, 1, 2].map(adapter));
    assert_eq!(seated_after(&mut rig, &[&a, &b, &a, &c]), [0, 2]);
    a.pinned.store(true, Ordering::Relaxed);
    assert_eq!(seated_after(&mut rig, &[&b]), [0, 1]);
}

#[test]
fn only_jobs_that_cannot_delay_it_pass_one_that_waits_for_a_slot() {
    let (mut rig, [pinned, busy, other]) = (rig(2), [0, 1, 2].map(adapter));
    pinned.pinned.store(true, Ordering::Relaxed);
    seated_after(&mut rig, &[&pinned]);
    for request in [with(&busy, 20), with(&other, 1), with(&busy, 1), request(0..9, 1), with(&pinned, 1)] {
        rig.add(request);
    }
    let mut order = Vec::new();
    while rig.plan().is_some() && rig.settle() {
        let ended =
            (1..6).filter(|&client| rig.clients[client].answer.end.is_some() && !order.contains(&client));
        order.extend(Vec::from_iter(ended));
    }
    assert_eq!(order, [4, 5, 1, 2, 3]);
}

#[test]
fn a_worker_forgets_an_adapter_once_nothing_has_it() {
    let (mut rig, [kept, gone]) = (rig(1), [0, 1].map(adapter));
    seated_after(&mut rig, &[&gone, &kept]);
    rig.clients.clear();
    drop(gone);
    rig.scheduler.sweep_adapters();
    rig.finish();
    assert_eq!(Vec::from_iter(rig.worker.adapters), [0]);
}
