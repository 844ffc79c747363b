//! The rules by which no client starves another, each under random loads.

use proptest::collection::vec;
use proptest::prelude::*;

use super::{Rig, group, request};
use crate::scheduler::{Chunking, Policy, Request};
use crate::testing::config;

const USUAL: Policy = Policy { prefix_caching: true, chunking: Chunking::UpTo(usize::MAX) };
const STEP_TOKENS: u32 = 32;
/// Two steps are in flight when a request comes, and its own is the third.
const STEPS_FOR_A_SHORT_REQUEST: usize = 3;

fn rig(pages: u32, max_sequences: u32) -> Rig {
    Rig::new(vec![group(4, pages, None)], max_sequences, STEP_TOKENS, USUAL)
}

/// No other prompt starts as this one does.
fn prompt(rig: &Rig, tokens: u32, max_tokens: usize) -> Request {
    request((0..tokens).map(|index| rig.clients.len() as u32 + index), max_tokens)
}

impl Rig {
    /// Ends a step, and plans as far ahead as the engine does.
    fn step(&mut self) {
        self.settle();
        while self.in_flight.len() < 2 && self.plan().is_some() {}
    }

    /// How many steps end before `client` has its first token. `meanwhile` is called before each.
    fn steps_until_served(&mut self, client: usize, mut meanwhile: impl FnMut(&mut Self)) -> usize {
        let is_served = |_: &usize| {
            meanwhile(self);
            self.step();
            !self.clients[client].answer.tokens.is_empty()
        };
        (1..2000).find(is_served).expect("it starves")
    }

    fn steps_for(&mut self, request: Request) -> usize {
        self.add(request);
        self.steps_until_served(self.clients.len() - 1, |_| ())
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn a_short_request_passes_long_prompts(
        lengths in vec(prop_oneof![Just(300), Just(140), Just(69)], 1..6),
        warm_up in 1..4,
        short in 1..=STEP_TOKENS / 8,
    ) {
        let mut rig = rig(1000, 8);
        lengths.into_iter().for_each(|length| rig.add(prompt(&rig, length, 1)));
        (0..warm_up).for_each(|_| rig.step());
        // The end of a long prompt may fit a step and fill it, and then goes first.
        prop_assert!(rig.steps_for(prompt(&rig, short, 1)) <= STEPS_FOR_A_SHORT_REQUEST + 2);
    }

    #[test]
    fn a_call_gives_up_places_and_pages_to_another(
        choices in 2..20_u64,
        places in 2..8_u32,
        pages in prop_oneof![14..30_u32, Just(1000)],
        warm_up in 1..30,
    ) {
        let mut rig = rig(pages, places);
        rig.add_choices(&request(0..3, 40), choices);
        (0..warm_up).for_each(|_| rig.step());
        prop_assert!(rig.steps_for(prompt(&rig, 6, 1)) <= STEPS_FOR_A_SHORT_REQUEST);
    }

    #[test]
    fn an_urgent_request_enters_a_full_batch(places in 1..8_u32, pages in prop_oneof![12..30_u32, Just(1000)], warm_up in 1..30) {
        let mut rig = rig(pages, places);
        (0..places + 2).for_each(|_| rig.add(prompt(&rig, 3, 40)));
        (0..warm_up).for_each(|_| rig.step());
        let urgent = Request { priority: -1, ..prompt(&rig, 12, 1) };
        prop_assert!(rig.steps_for(urgent) <= STEPS_FOR_A_SHORT_REQUEST);
    }

    #[test]
    fn short_requests_cannot_starve_a_long_prompt(
        short in 1..12_u32,
        answer in 1..6_usize,
        pages in prop_oneof![51..60_u32, Just(1000)],
        warm_up in 0..6,
    ) {
        let (mut rig, long) = (rig(pages, 4), 200);
        let flood = |rig: &mut Rig| {
            while rig.scheduler.waiting() < 4 {
                rig.add(prompt(rig, short, answer));
            }
        };
        for _ in 0..warm_up {
            flood(&mut rig);
            rig.step();
        }
        rig.add(prompt(&rig, long, 1));
        // It waits for those before it and for one more round, and then has half of what the others leave.
        let most = 4 * (answer + 3) + long.div_ceil((STEP_TOKENS - 3) / 2) as usize;
        prop_assert!(rig.steps_until_served(rig.clients.len() - 1, flood) <= most);
    }
}

#[test]
fn calls_that_want_more_than_there_is_get_equal_places() {
    let mut rig = rig(1000, 6);
    for _ in 0..3 {
        rig.add_choices(&prompt(&rig, 3, 40), 10);
        (0..3).for_each(|_| rig.step());
    }
    let places = |call| rig.scheduler.running.values().filter(|sequence| sequence.job.call.0 == call).count();
    assert_eq!([0, 10, 20].map(places), [2; 3]);
    rig.finish();
}

#[test]
fn nothing_is_preempted_for_a_job_that_would_still_not_fit() {
    let mut rig = rig(60, 8);
    rig.add(prompt(&rig, 120, 20));
    rig.add_choices(&prompt(&rig, 3, 10), 4);
    (0..7).for_each(|_| rig.step());
    rig.add(prompt(&rig, 120, 1));
    rig.step();
    assert_eq!((rig.scheduler.running(), rig.scheduler.tally.preemptions), (5, 0));
    rig.finish();
}

#[test]
fn a_late_mask_costs_its_neighbour_no_step() {
    let mut rig = rig(1000, 4);
    let mut guided = prompt(&rig, 3, 30);
    guided.sampling.grammar = Some(Default::default());
    rig.add(guided);
    rig.add(prompt(&rig, 3, 30));
    (0..=20).for_each(|_| rig.step());
    let [guided, plain] = [0, 1].map(|client| rig.clients[client].answer.tokens.len());
    assert!(plain == 20 && (2..=6).contains(&guided));
    rig.finish();
}
