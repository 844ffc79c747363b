//! Follows one sequence through its grammar. The sequence's next token mask is computed on a shared thread during
//! the forward pass. No time limit applies, so whether a grammar succeeds does not depend on the load.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use pypto_proto::Grammar;

use super::cache::GrammarCache;
use super::lock;
use super::matcher::{Mask, Matcher};
use super::threads::{CHEAP_MASKS, COSTLY_MASKS, Task, processor_time};

/// A grammar is costly while its recent masks have taken more processor time than this on average. Those of a JSON
/// schema usually take well under a millisecond.
const COSTLY_MASK: Duration = Duration::from_millis(4);

/// One sequence's progress through its grammar. Dropping the guide cancels the work that is queued for it.
pub struct Guide(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    is_ready: Condvar,
}

struct State {
    /// The matcher, which is absent while a thread has it or is about to. An error is final.
    matcher: Option<Result<Matcher, String>>,
    /// The generated tokens that the matcher has yet to consume.
    backlog: VecDeque<u32>,
    is_compiled: bool,
    /// A moving average of a mask's processor time, in which the latest mask counts for a quarter.
    average_cost: Duration,
}

impl Guide {
    /// Starts taking `grammar` past the tokens that were `generated` earlier.
    pub fn start(cache: &GrammarCache, grammar: &Grammar, generated: &[u32]) -> Self {
        let entry = cache.entry(grammar);
        let state = Mutex::new(State {
            matcher: None,
            backlog: generated.iter().copied().collect(),
            is_compiled: entry.is_compiled(),
            average_cost: Duration::ZERO,
        });
        let shared = Arc::new(Shared { state, is_ready: Condvar::new() });
        let compiled = Arc::clone(&entry);
        if let Err(error) = entry.when_compiled(shared.task(move || (compiled.matcher(), Duration::ZERO))) {
            lock(&shared.state).matcher = Some(Err(error));
        }
        Self(shared)
    }

    /// Moves on by one token, and starts on the next mask.
    pub fn record(&mut self, token: u32) {
        let mut state = lock(&self.0.state);
        state.backlog.push_back(token);
        self.0.process_backlog(&mut state);
    }

    /// Returns whether the next mask can be expected about as soon as a forward pass ends.
    pub fn is_fast(&self) -> bool {
        let state = lock(&self.0.state);
        state.is_compiled && state.backlog.is_empty() && !state.is_costly()
    }

    /// Returns the mask that follows the last token, or `None` if it is not ready by `deadline`.
    pub fn mask(&self, deadline: Instant) -> Option<Result<Mask, String>> {
        let timeout = deadline.saturating_duration_since(Instant::now());
        let waited =
            self.0.is_ready.wait_timeout_while(lock(&self.0.state), timeout, |state| state.matcher.is_none());
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        match state.matcher.as_ref()? {
            Ok(matcher) => Some(Ok(matcher.mask().clone())),
            Err(error) => Some(Err(error.clone())),
        }
    }
}

impl State {
    fn is_costly(&self) -> bool {
        self.average_cost > COSTLY_MASK
    }
}

impl Shared {
    /// Queues the backlog's next token, or wakes the sampler if there is none. Each token is a task of its own, so a
    /// long replay takes turns with the other sequences.
    fn process_backlog(self: &Arc<Self>, state: &mut State) {
        let has_work = !state.backlog.is_empty();
        let Some(Ok(mut matcher)) = state.matcher.take_if(|matcher| has_work && matcher.is_ok()) else {
            return self.is_ready.notify_one();
        };
        let token = state.backlog.pop_front().expect("it has work");
        let threads = if state.is_costly() { &COSTLY_MASKS } else { &CHEAP_MASKS };
        let advance = self.task(move || {
            let began = processor_time();
            (matcher.advance(token).map(|()| matcher), processor_time() - began)
        });
        if let Err(error) = threads.run(advance) {
            state.matcher = Some(Err(error));
        }
    }

    /// Wraps `work`, which returns the matcher and its mask's cost, in a task that is skipped if the guide has gone.
    fn task(
        self: &Arc<Self>,
        work: impl FnOnce() -> (Result<Matcher, String>, Duration) + Send + 'static,
    ) -> Task {
        let guide: Weak<Self> = Arc::downgrade(self);
        Box::new(move || {
            if guide.strong_count() == 0 {
                return;
            }
            let (matcher, cost) = work();
            let Some(shared) = guide.upgrade() else { return };
            let mut state = lock(&shared.state);
            state.average_cost = (3 * state.average_cost + cost) / 4;
            state.matcher = Some(matcher);
            state.is_compiled = true;
            shared.process_backlog(&mut state);
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::grammar::Vocabulary;

    const END: u32 = 990;
    const THINK: u32 = 1012;

    fn mask(guide: &Guide) -> Result<Mask, String> {
        guide.mask(Instant::now() + Duration::from_secs(200)).unwrap()
    }

    fn guide(lark: &str, generated: &[u32]) -> Guide {
        let source = json!({"grammars": [{"lark_grammar": lark}]}).to_string();
        let grammar = Grammar { source, end_tokens: vec![END], ..Grammar::default() };
        Guide::start(&GrammarCache::new(Vocabulary::tiny()), &grammar, generated)
    }

    /// Returns whether the thinking marker and the end token are allowed.
    fn choices(guide: &mut Guide) -> [bool; 2] {
        let mut logits = [0.0; 1024];
        mask(guide).unwrap().apply(&mut logits);
        [THINK, END].map(|token| logits[token as usize].is_finite())
    }

    #[test]
    fn the_end_is_allowed_once_the_text_is_whole_also_after_a_replay() {
        let lark = r#"start: "<think>" "<think>"?"#;
        let mut live = guide(lark, &[]);
        for (count, expected) in [[true, false], [true, true], [false, true]].into_iter().enumerate() {
            assert_eq!(choices(&mut live), expected);
            assert_eq!(choices(&mut guide(lark, &vec![THINK; count])), expected);
            live.record(if expected[0] { THINK } else { END });
        }
        assert_eq!(choices(&mut live), [false, true]);
    }

    #[test]
    fn a_long_replay_has_the_allowance_that_the_first_run_had() {
        let tokens = Vocabulary::tiny().tokens().unwrap();
        let id = |text: &str| tokens.iter().position(|token| token == text.as_bytes()).unwrap() as u32;
        let generated = [id("a"), id("b"), id(" ")].repeat(200);
        assert!(mask(&guide(r"start: /(\w+ ?){1,500}/", &generated)).unwrap().allows(END));
    }

    #[test]
    fn a_grammar_is_compiled_once() {
        let cache = GrammarCache::new(Vocabulary::tiny());
        let source = json!({"grammars": [{"lark_grammar": "start: /a/"}]}).to_string();
        let grammar = Grammar { source, end_tokens: vec![END], ..Grammar::default() };
        assert!(!cache.entry(&grammar).is_compiled());
        mask(&Guide::start(&cache, &grammar, &[])).unwrap();
        assert!(cache.entry(&grammar).is_compiled());
    }

    #[test]
    fn an_error_is_final() {
        let mut strayed = guide(r#"start: "a""#, &[]);
        for _ in 0..2 {
            strayed.record(THINK);
            assert!(mask(&strayed).is_err());
        }
        assert!(mask(&guide("start: missing", &[])).is_err_and(|error| error.contains("missing")));
    }
}
