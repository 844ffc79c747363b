use pypto_proto::Description;

use super::{Rig, group, request};
use crate::scheduler::{Chunking, Policy, Request, Reset, plan};

const USUAL: Policy = Policy { prefix_caching: true, chunking: Chunking::UpTo(usize::MAX) };

/// Pages of 4 tokens, and steps of 10.
fn rig(pages: u32) -> Rig {
    Rig::new(vec![group(4, pages, None)], 8, 10, USUAL)
}

/// Runs the requests one after another, and returns how much of each was cached.
fn hits(mut rig: Rig, requests: impl IntoIterator<Item = Request>) -> Vec<usize> {
    for request in requests {
        rig.add(request);
        rig.finish();
    }
    rig.clients.iter().map(|client| client.cached_tokens).collect()
}

#[test]
fn a_long_prompt_is_chunked_beside_a_decoding_sequence_without_waiting_for_results() {
    let mut rig = rig(100);
    rig.add(request(0..3, 3));
    rig.add(request(5..30, 1));
    let steps: Vec<_> = std::iter::from_fn(|| rig.plan()).collect();
    assert_eq!(steps, [[3, 7], [1, 9], [1, 9]]);
    rig.finish();
}

#[test]
fn prompts_and_decoding_take_turns_on_a_worker_that_cannot_mix_them() {
    let limits =
        Description { max_sequences: 8, max_step_tokens: 10, unmixed_steps: true, ..Description::default() };
    let mut rig = Rig::of(Description { cache_groups: vec![group(4, 100, None)], ..limits }, USUAL);
    rig.add(request(0..3, 5));
    rig.add(request(5..30, 2));
    let steps: Vec<_> = std::iter::from_fn(|| rig.plan()).collect();
    assert_eq!(steps, [&[3, 7][..], &[1], &[10], &[1], &[8], &[1, 1], &[1]]);
    rig.finish();
}

#[test]
fn a_chunk_limit_lets_a_short_prompt_pass_a_long_one() {
    let mut rig = Rig::new(vec![group(4, 100, None)], 8, 10, Policy { chunking: Chunking::UpTo(6), ..USUAL });
    rig.add(request(0..50, 1));
    rig.add(request(0..3, 1));
    assert_eq!(rig.plan().unwrap(), [6, 3]);
}

#[test]
fn without_chunking_a_prompt_waits_for_a_step_that_holds_it() {
    let mut rig = Rig::new(vec![group(4, 100, None)], 8, 10, Policy { chunking: Chunking::Whole, ..USUAL });
    rig.add(request(0..6, 2));
    rig.add(request(1..8, 1));
    assert_eq!([rig.plan().unwrap(), rig.plan().unwrap()], [vec![6], vec![1, 7]]);
}

#[test]
fn a_hit_is_whole_pages_and_leaves_a_token_to_run() {
    let prompts = [request(0..12, 1), request(0..12, 1), request(0..13, 1), request((0..7).chain(0..6), 1)];
    assert_eq!(hits(rig(100), prompts), [0, 8, 12, 4]);
}

#[test]
fn salts_keep_prefixes_apart() {
    let salted = |salt: Option<&str>| Request { cache_salt: salt.map(String::from), ..request(0..9, 1) };
    assert_eq!(
        hits(rig(100), [None, Some(""), Some("a"), Some("b"), Some("a")].map(salted)),
        [0, 0, 0, 0, 8]
    );
}

#[test]
fn a_scored_prompt_is_computed_whole_and_still_fills_the_cache() {
    let scored = Request { score_prompt: true, ..request(0..9, 0) };
    assert_eq!(hits(rig(100), [scored.clone(), request(0..9, 1), scored]), [0, 8, 0]);
}

#[test]
fn eviction_takes_the_tail_of_the_least_recently_used_prefix() {
    let prompts = [request(0..13, 1), request(20..29, 1), request(40..45, 1), request(0..13, 1)];
    assert_eq!(hits(rig(6), prompts), [0, 0, 0, 8]);
}

#[test]
fn a_hit_ends_where_every_group_can_go_on() {
    let rig = Rig::new(vec![group(4, 100, None), group(6, 100, Some(5))], 8, 10, USUAL);
    assert_eq!(hits(rig, [request(0..35, 1), request(0..35, 1)]), [0, 24]);
}

#[test]
fn a_window_group_needs_pages_for_its_window_only() {
    let mut rig = Rig::new(vec![group(2, 8, Some(3))], 8, 10, USUAL);
    rig.add(request(0..100, 100));
    rig.finish();
}

#[test]
fn an_abort_frees_pages_at_once_and_its_late_result_is_dropped() {
    let mut rig = rig(100);
    rig.add(request(0..9, 50));
    rig.plan();
    rig.abort(0);
    assert_eq!(rig.scheduler.cache_usage(), 0.0);
    rig.finish();
    assert!(rig.clients[0].answer.tokens.is_empty());
}

#[test]
fn running_out_of_pages_preempts_the_youngest_and_changes_no_token() {
    let mut rig = rig(6);
    rig.add(request(0..4, 20));
    rig.add(request(1..5, 20));
    while rig.scheduler.tally.preemptions == 0 {
        rig.plan();
        assert!(rig.settle());
    }
    assert_eq!(rig.scheduler.waiting.values().map(|job| job.id.0).collect::<Vec<_>>(), [1]);
    rig.finish();
}

#[test]
fn a_failed_sequence_ends_alone_and_publishes_nothing() {
    let mut rig = rig(100);
    rig.add(request(0..5, 5));
    rig.add(request(1..6, 5));
    let mut result = rig.worker.run(plan(std::slice::from_mut(&mut rig.scheduler)).unwrap().remove(0));
    result.results[0].error = Some("NaN".into());
    let ends: Vec<_> = rig.scheduler.settle(result).into_iter().map(|update| update.end).collect();
    assert_eq!(ends, [Some(super::End::Failed("NaN".into())), None]);
    (0..2).for_each(|client| rig.abort(client));
    assert_eq!(hits(rig, [request(0..5, 1), request(1..6, 1)])[2..], [0, 4]);
}

#[test]
fn choices_wait_for_the_first_ones_pages_and_share_them() {
    let mut rig = rig(100);
    rig.add_choices(&request(0..26, 2), 3);
    rig.finish();
    assert_eq!(rig.clients.iter().map(|client| client.cached_tokens).collect::<Vec<_>>(), [0, 24, 24]);
}

#[test]
fn a_lower_priority_value_is_admitted_first_and_preempted_last() {
    let mut queued = rig(100);
    queued.add(request(0..3, 1));
    queued.add(Request { priority: -1, ..request(0..4, 1) });
    assert_eq!(queued.plan().unwrap(), [4, 3]);

    let mut short = rig(2);
    short.add(request(0..3, 5));
    short.plan();
    short.add(Request { priority: -1, ..request(5..9, 4) });
    while short.clients.iter().all(|client| client.answer.end.is_none()) {
        short.plan();
        short.settle();
    }
    assert!(short.clients[0].answer.end.is_none());
    short.finish();
}

#[test]
fn a_reset_forgets_prefixes_even_those_of_a_running_sequence() {
    let mut rig = rig(100);
    rig.add(request(0..9, 2));
    rig.plan();
    rig.settle();
    rig.scheduler.reset_prefix_cache(Reset { running: false, host_tier: true });
    assert_eq!(hits(rig, [request(0..9, 1), request(0..9, 1)]), [0, 0, 8]);
}

fn drafting(max_step_tokens: u32) -> Rig {
    let cache_groups = vec![group(4, 100, None)];
    let limits = Description { cache_groups, max_sequences: 8, max_step_tokens, ..Description::default() };
    Rig::of(Description { max_drafts: 3, caches_next_token: true, ..limits }, USUAL)
}

#[test]
fn drafts_are_planned_ahead_of_results_and_never_past_the_last_token() {
    let mut rig = drafting(10);
    rig.add(request(0..3, 7));
    assert_eq!(Vec::from_iter(std::iter::from_fn(|| rig.plan())), [[3], [4], [2]]);
    rig.finish();
}

#[test]
fn drafts_take_nothing_from_other_sequences_or_the_queue() {
    let mut rig = drafting(7);
    (0..3).for_each(|first| rig.add(request(first..first + 2, 20)));
    assert_eq!([rig.plan().unwrap(), rig.plan().unwrap()], [[2, 2, 2], [4, 2, 1]]);
    rig.add(request(0..7, 1));
    assert_eq!([rig.plan().unwrap(), rig.plan().unwrap()], [[1, 1, 1, 4], [2, 1, 1, 3]]);
    rig.finish();
}

#[test]
fn a_draft_layers_pages_are_shared_only_if_the_next_token_is_too() {
    let prompts = [request(0..10, 1), request(0..9, 1), request((0..8).chain([0]), 1)];
    assert_eq!(hits(drafting(10), prompts), [0, 8, 4]);
}

#[test]
fn usage_is_that_of_the_full_history() {
    let mut rig = Rig::new(vec![group(4, 100, None), group(4, 4, Some(3))], 8, 10, USUAL);
    rig.add(request(0..8, 1));
    rig.plan();
    assert_eq!(rig.scheduler.cache_usage(), 0.02);
}
