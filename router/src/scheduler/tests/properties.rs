//! Random events under random limits. The seed is fixed; `PROPTEST_RNG_SEED` and `PROPTEST_CASES` vary it.

use std::sync::atomic::Ordering;

use proptest::collection::vec;
use proptest::prelude::*;
use pypto_proto::{CacheGroup, Description};

use super::worker::VOCAB;
use super::{Rig, adapter, group, request, slots};
use crate::scheduler::cache::STEP_FETCH_BYTES;
use crate::scheduler::{Chunking, FaultId, Policy, Request, Reset};
use crate::testing::config;

const MAX_PROMPT: u32 = 28;
const MAX_NEW: u32 = 20;
const ADAPTERS: usize = 4;

#[derive(Clone, Debug)]
enum Event {
    /// With this many choices, and perhaps one of the adapters.
    Add(Box<Request>, u64, Option<usize>),
    ResetPrefixCache(Reset),
    Replace(usize),
    Pin(usize, bool),
    Abort(usize),
    Plan,
    Settle,
    Crash,
}

fn requests() -> impl Strategy<Value = Request> {
    // A few stems, so that prompts share prefixes of every length.
    let prompt = (0..3_u32, 0..MAX_PROMPT - 4, vec(0..VOCAB, 1..=4)).prop_map(|(stem, len, tail)| {
        (0..len).map(|index| (index + stem) % VOCAB).chain(tail).collect::<Vec<_>>()
    });
    let flags = (
        prop::bool::weighted(0.2),
        prop::option::weighted(0.2, "[ab]"),
        prop_oneof![Just(0), -1..2_i64],
        prop::bool::weighted(0.2),
    );
    (prompt, 0..=MAX_NEW as usize, vec(0..VOCAB, 0..2), flags).prop_map(
        |(prompt, max_tokens, stops, flags)| {
            let mut request = Request {
                score_prompt: flags.0,
                cache_salt: flags.1,
                priority: flags.2,
                ..request(prompt, max_tokens)
            };
            request.sampling.stop_tokens = stops;
            request.sampling.grammar = flags.3.then(Default::default);
            request
        },
    )
}

fn events() -> impl Strategy<Value = Event> {
    prop_oneof![
        3 => (requests(), prop_oneof![Just(1), 1..4_u64], prop::option::of(0..ADAPTERS))
            .prop_map(|(request, n, adapter)| Event::Add(request.into(), n, adapter)),
        1 => prop_oneof![
            any::<(bool, bool)>().prop_map(|(running, host_tier)| Event::ResetPrefixCache(Reset { running, host_tier })),
            (0..ADAPTERS).prop_map(Event::Replace),
            (0..ADAPTERS, any::<bool>()).prop_map(|(index, pinned)| Event::Pin(index, pinned)),
        ],
        1 => any::<usize>().prop_map(Event::Abort),
        8 => Just(Event::Plan),
        8 => Just(Event::Settle),
        1 => Just(Event::Crash),
    ]
}

/// Pools from the least that the protocol allows to a few times that.
fn groups(step_tokens: u32) -> impl Strategy<Value = CacheGroup> {
    let longest = MAX_PROMPT + MAX_NEW;
    let window = (prop::option::weighted(0.4, 0..9_u32), prop_oneof![Just(0), 1..9_u32]);
    let host = (prop_oneof![0..4_u32, 0..100_u32], (1..8_u64).prop_map(|pages| STEP_FETCH_BYTES / pages));
    (prop_oneof![1..5_u32, 1..7_u32], window, 0..3_u32, prop_oneof![Just(0), 0..30_u32], host).prop_map(
        move |(page_tokens, (window, stride_tokens), lookahead_tokens, spare, (host_pages, page_bytes))| {
            let reach = |window| window + stride_tokens.saturating_sub(1) + step_tokens + page_tokens - 1;
            let tokens = window.map_or(longest, reach).min(longest);
            let pages = (tokens + lookahead_tokens).div_ceil(page_tokens) + spare;
            CacheGroup {
                lookahead_tokens,
                stride_tokens,
                host_pages,
                page_bytes,
                ..group(page_tokens, pages, window)
            }
        },
    )
}

fn limits() -> impl Strategy<Value = (Chunking, u32, Vec<CacheGroup>)> {
    let chunked = ((1..40_usize).prop_map(Chunking::UpTo), 1..40_u32);
    prop_oneof![4 => chunked, 1 => Just((Chunking::Whole, MAX_PROMPT + MAX_NEW))].prop_flat_map(
        |(chunking, step_tokens)| (Just(chunking), Just(step_tokens), vec(groups(step_tokens), 1..4)),
    )
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn every_request_gets_its_own_tokens_and_every_page_comes_back(
        (chunking, max_step_tokens, cache_groups) in limits(),
        max_sequences in 1..7_u32,
        max_drafts in prop_oneof![Just(0), 1..5_u32],
        adapter_slots in prop_oneof![Just(0), 1..4_u32],
        caches_next_token: bool,
        unmixed_steps in prop::bool::weighted(0.3),
        prefix_caching in prop::bool::weighted(0.8),
        events in vec(events(), 0..120),
    ) {
        let limits = Description { cache_groups, max_sequences, max_step_tokens, ..Description::default() };
        let limits = Description { max_drafts, caches_next_token, unmixed_steps, adapters: slots(adapter_slots), ..limits };
        let mut rig = Rig::of(limits, Policy { prefix_caching, chunking });
        let mut adapters: Vec<_> = (0..ADAPTERS as u64).map(adapter).collect();
        for (fresh_id, event) in (ADAPTERS as u64..).zip(events) {
            match event {
                Event::Add(request, n, index) => {
                    let adapter = index.filter(|_| adapter_slots > 0).map(|index| adapters[index].clone());
                    rig.add_choices(&Request { adapter, ..*request }, n);
                }
                Event::ResetPrefixCache(reset) => rig.scheduler.reset_prefix_cache(reset),
                Event::Replace(index) => {
                    adapters[index] = adapter(fresh_id);
                    rig.scheduler.sweep_adapters();
                }
                Event::Pin(index, pinned) => adapters[index].pinned.store(pinned, Ordering::Relaxed),
                Event::Abort(client) if !rig.clients.is_empty() => rig.abort(client % rig.clients.len()),
                Event::Crash => _ = rig.crash(FaultId(0)),
                Event::Plan if rig.in_flight.len() < 3 => _ = rig.plan(),
                _ => _ = rig.settle(),
            }
        }
        rig.finish();
        // Again, so that what was evicted meanwhile is asked for.
        for request in Vec::from_iter(rig.clients.iter().map(|client| client.request.clone())) {
            rig.add(request);
        }
        rig.finish();
    }
}
