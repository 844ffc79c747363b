//! Compiles each grammar once before a worker gets it, so that a bad one is a 400, and remembers the verdict.
//!
//! A compilation cannot be stopped. So only a few run at once, and large grammars cannot take all those places.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::mpsc::sync_channel;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pypto_grammar::{Matcher, STACK_BYTES, Vocabulary, processor_time};
use pypto_proto::Grammar;

use crate::budget::Account;
use crate::error::RequestError;

/// llguidance's own limits end most explosive grammars far sooner.
const COMPILE_TIME: Duration = Duration::from_secs(5);
/// A request that has found no place for this long gets a 429.
const QUEUE_TIME: Duration = Duration::from_secs(30);
/// A waiting request looks this often whether its client has gone.
const POLL_TIME: Duration = Duration::from_millis(100);
const LARGE_SOURCE_BYTES: usize = 16 << 10;
/// How many small grammars, and how many large ones, may be compiling.
const PLACES: [usize; 2] = [2, 1];
/// This many requests may wait for a verdict without holding up others. Each has a blocking thread. Any more keep
/// their turn at reading bodies, so that no further ones come.
const MOST_WAITING: usize = 400;
/// A compilation needs up to this much memory for each byte of its source, as measured on 1,000 bounded numbers.
const BYTES_PER_SOURCE_BYTE: usize = 400;
/// Sources that would be charged more are long lists of values, which take far less.
const MOST_COMPILE_BYTES: usize = 128 << 20;
const MOST_VERDICTS: usize = 4096;

type Verdict = Result<(), String>;

/// What all requests share.
pub struct GrammarChecks {
    vocabulary: Arc<Vocabulary>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// A grammar has none while it is compiling.
    verdicts: HashMap<blake3::Hash, Option<Verdict>>,
    compiling: [usize; 2],
    waiting: usize,
}

/// Tries the grammars of one request.
pub struct Compiler<'a> {
    checks: &'a Arc<GrammarChecks>,
    end_tokens: &'a [u32],
    account: &'a Account,
    time_left: Cell<Duration>,
    /// Why a check could not be made, where that is no fault of the grammar's.
    obstacle: Cell<Option<RequestError>>,
}

impl GrammarChecks {
    pub fn new(vocabulary: Arc<Vocabulary>) -> Arc<Self> {
        Arc::new(Self { vocabulary, state: Mutex::default(), changed: Condvar::new() })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the verdict if there is one. Otherwise the caller has a place, and must compile the grammar.
    fn verdict_or_place(
        &self,
        key: blake3::Hash,
        size: usize,
        account: &Account,
    ) -> Result<Option<Verdict>, RequestError> {
        let (due, mut state) = (Instant::now() + QUEUE_TIME, self.lock());
        loop {
            match state.verdicts.get(&key) {
                Some(Some(verdict)) => return Ok(Some(verdict.clone())),
                None if state.compiling[size] < PLACES[size] => break,
                None if Instant::now() > due && !account.is_offline() => {
                    return Err(RequestError::Overloaded);
                }
                _ => account.check_client()?,
            }
            if state.waiting < MOST_WAITING {
                account.end_turn();
            }
            state.waiting += 1;
            state = self.changed.wait_timeout(state, POLL_TIME).unwrap_or_else(PoisonError::into_inner).0;
            state.waiting -= 1;
        }
        if state.verdicts.len() >= MOST_VERDICTS {
            state.verdicts.retain(|_, verdict| verdict.is_none());
        }
        state.verdicts.insert(key, None);
        state.compiling[size] += 1;
        Ok(None)
    }

    fn give_up_place(&self, key: blake3::Hash, size: usize, verdict: Option<Verdict>) {
        let mut state = self.lock();
        state.compiling[size] -= 1;
        match verdict {
            Some(_) => state.verdicts.insert(key, verdict),
            None => state.verdicts.remove(&key),
        };
        self.changed.notify_all();
    }
}

impl<'a> Compiler<'a> {
    /// Calls `write` with a compiler. Its result stands unless a check could not be made.
    pub fn with(
        checks: &'a Arc<GrammarChecks>,
        end_tokens: &'a [u32],
        account: &'a Account,
        write: impl FnOnce(&Self) -> Result<Grammar, RequestError>,
    ) -> Result<Grammar, RequestError> {
        // Reading the vocabulary does not count against the time limit. If it fails, so does each check.
        let _ = checks.vocabulary.load();
        let compiler =
            Self { checks, end_tokens, account, time_left: COMPILE_TIME.into(), obstacle: None.into() };
        let outcome = write(&compiler);
        compiler.obstacle.take().map_or(outcome, Err)
    }

    pub fn check(&self, source: String) -> Result<Grammar, String> {
        if self.end_tokens.is_empty() {
            return Err("the checkpoint has no end-of-sequence token".into());
        }
        let grammar = Grammar { source, end_tokens: self.end_tokens.into(), ignore_eos: false };
        let verdict = self.verdict(&grammar).unwrap_or_else(|obstacle| {
            self.time_left.set(Duration::ZERO);
            self.obstacle.set(Some(obstacle));
            Err(String::new())
        });
        verdict.map(|()| grammar)
    }

    pub fn is_overdue(&self) -> bool {
        self.time_left.get().is_zero()
    }

    fn verdict(&self, grammar: &Grammar) -> Result<Verdict, RequestError> {
        if self.is_overdue() {
            return Ok(too_slow());
        }
        let (key, size) =
            (blake3::hash(grammar.source.as_bytes()), usize::from(grammar.source.len() > LARGE_SOURCE_BYTES));
        if let Some(verdict) = self.checks.verdict_or_place(key, size, self.account)? {
            return Ok(verdict);
        }
        self.account.end_turn();
        let start = || {
            let memory =
                self.account.hold(MOST_COMPILE_BYTES.min(grammar.source.len() * BYTES_PER_SOURCE_BYTE))?;
            let (checks, grammar, (answer, answered)) =
                (Arc::clone(self.checks), grammar.clone(), sync_channel(1));
            let compile = move || {
                let verdict = Matcher::compile(&checks.vocabulary, &grammar).map(drop);
                // Its request may have given up long ago, and a second one must not fare better.
                let verdict = if processor_time() > COMPILE_TIME { too_slow() } else { verdict };
                drop(memory);
                checks.give_up_place(key, size, Some(verdict.clone()));
                let _ = answer.send(verdict);
            };
            let thread = std::thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
            thread.spawn(compile).map(|_| answered).map_err(|_| RequestError::Overloaded)
        };
        let (answered, began) =
            (start().inspect_err(|_| self.checks.give_up_place(key, size, None))?, Instant::now());
        let verdict = answered.recv_timeout(self.time_left.get()).unwrap_or_else(|_| too_slow());
        self.time_left.set(self.time_left.get().saturating_sub(began.elapsed()));
        Ok(verdict)
    }
}

fn too_slow() -> Verdict {
    Err(format!("it is too complex: it took over {COMPILE_TIME:?} to compile"))
}
