//! Compiles each grammar once before a worker gets it, so that a bad one is a 400, and remembers the verdict.
//!
//! A compilation cannot be stopped. So only a few run at once, and large grammars cannot take all those slots.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::mpsc::sync_channel;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pypto_common::grammar::{Matcher, STACK_BYTES, Vocabulary, processor_time};
use pypto_proto::Grammar;

use crate::budget::Account;
use crate::error::RequestError;

/// The time limit for compiling a request's grammars. llguidance's own limits end most explosive grammars far sooner.
const COMPILE_TIME: Duration = Duration::from_secs(5);
/// A request that has found no slot for this long gets a 429.
const QUEUE_TIME: Duration = Duration::from_secs(30);
/// A waiting request looks this often whether its client has gone.
const POLL_TIME: Duration = Duration::from_millis(100);
const LARGE_SOURCE_BYTES: usize = 16 << 10;
/// How many small grammars, and how many large ones, may be compiling.
const COMPILE_SLOTS: [usize; 2] = [2, 1];
/// This many requests may wait for a verdict without holding up others. Each has a blocking thread. Any more keep their
/// permit to parse a body, so that no further ones come.
const MAX_WAITING: usize = 400;
/// A compilation needs up to this much memory for each byte of its source, as measured on 1,000 bounded numbers.
const BYTES_PER_SOURCE_BYTE: usize = 400;
/// The most that a compilation is charged. Sources that would be charged more are long lists of values, which take far
/// less.
const MAX_COMPILE_BYTES: usize = 128 << 20;
const MAX_VERDICTS: usize = 4096;

type Verdict = Result<(), String>;

/// The cache of verdicts and the slots for compiling, which all requests share.
pub struct GrammarChecks {
    vocabulary: Arc<Vocabulary>,
    state: Mutex<CheckState>,
    changed: Condvar,
}

#[derive(Default)]
struct CheckState {
    /// The verdict on each grammar, by the hash of its source. A grammar has `None` while it is compiling.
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

    fn lock(&self) -> MutexGuard<'_, CheckState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the verdict if there is one. Otherwise the caller has taken a slot, and must compile the grammar.
    fn verdict_or_slot(
        &self,
        key: blake3::Hash,
        size_class: usize,
        account: &Account,
    ) -> Result<Option<Verdict>, RequestError> {
        let due = Instant::now() + QUEUE_TIME;
        let mut state = self.lock();
        loop {
            match state.verdicts.get(&key) {
                Some(Some(verdict)) => return Ok(Some(verdict.clone())),
                None if state.compiling[size_class] < COMPILE_SLOTS[size_class] => break,
                None if Instant::now() > due && !account.is_offline() => {
                    return Err(RequestError::Overloaded);
                }
                _ => account.check_client()?,
            }
            if state.waiting < MAX_WAITING {
                account.release_permit();
            }
            state.waiting += 1;
            state = self.changed.wait_timeout(state, POLL_TIME).unwrap_or_else(PoisonError::into_inner).0;
            state.waiting -= 1;
        }
        if state.verdicts.len() >= MAX_VERDICTS {
            state.verdicts.retain(|_, verdict| verdict.is_none());
        }
        state.verdicts.insert(key, None);
        state.compiling[size_class] += 1;
        Ok(None)
    }

    fn release_slot(&self, key: blake3::Hash, size_class: usize, verdict: Option<Verdict>) {
        let mut state = self.lock();
        state.compiling[size_class] -= 1;
        match verdict {
            Some(_) => state.verdicts.insert(key, verdict),
            None => state.verdicts.remove(&key),
        };
        self.changed.notify_all();
    }
}

impl<'a> Compiler<'a> {
    /// Calls `write` with a compiler, and returns its result unless a check could not be made.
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
        match compiler.obstacle.take() {
            Some(obstacle) => Err(obstacle),
            None => outcome,
        }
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
        let key = blake3::hash(grammar.source.as_bytes());
        let size_class = usize::from(grammar.source.len() > LARGE_SOURCE_BYTES);
        if let Some(verdict) = self.checks.verdict_or_slot(key, size_class, self.account)? {
            return Ok(verdict);
        }
        self.account.release_permit();
        let start = || {
            let memory =
                self.account.reserve(MAX_COMPILE_BYTES.min(grammar.source.len() * BYTES_PER_SOURCE_BYTE))?;
            let checks = Arc::clone(self.checks);
            let grammar = grammar.clone();
            let (answer, answered) = sync_channel(1);
            let compile = move || {
                let verdict = Matcher::compile(&checks.vocabulary, &grammar).map(drop);
                // The request may have given up long ago, and a second request must not fare better.
                let verdict = if processor_time() > COMPILE_TIME { too_slow() } else { verdict };
                drop(memory);
                checks.release_slot(key, size_class, Some(verdict.clone()));
                let _ = answer.send(verdict);
            };
            let thread = std::thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
            thread.spawn(compile).map(|_| answered).map_err(|_| RequestError::Overloaded)
        };
        let answered = start().inspect_err(|_| self.checks.release_slot(key, size_class, None))?;
        let began = Instant::now();
        let verdict = answered.recv_timeout(self.time_left.get()).unwrap_or_else(|_| too_slow());
        self.time_left.set(self.time_left.get().saturating_sub(began.elapsed()));
        Ok(verdict)
    }
}

fn too_slow() -> Verdict {
    Err(format!("it is too complex: it took over {COMPILE_TIME:?} to compile"))
}
