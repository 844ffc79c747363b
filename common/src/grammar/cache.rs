//! The grammars that a worker has used last, so that each is compiled once for all its choices and requests.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};

use pypto_proto::Grammar;

use super::matcher::Matcher;
use super::threads::{CHEAP_MASKS, COMPILING, Task};
use super::{Vocabulary, lock};

const MAX_GRAMMARS: usize = 64;
/// The most source that the cached grammars have together, since a compiled grammar takes up to a few hundred times
/// the bytes of its source. The newest grammar is kept whatever its size.
const MAX_SOURCE_BYTES: usize = 384 << 10;

pub struct GrammarCache {
    vocabulary: Arc<Vocabulary>,
    /// The cached grammars, with the most recently used first.
    entries: Mutex<VecDeque<Arc<Entry>>>,
}

pub(super) struct Entry {
    vocabulary: Arc<Vocabulary>,
    grammar: Grammar,
    /// A matcher at the start of the grammar, or the compiler's error. It is set once the grammar has been compiled.
    start: OnceLock<Result<Mutex<Matcher>, String>>,
    /// The tasks that run once the grammar has been compiled.
    waiting: Mutex<Vec<Task>>,
}

impl GrammarCache {
    pub fn new(vocabulary: Arc<Vocabulary>) -> Self {
        Self { vocabulary, entries: Mutex::default() }
    }

    pub fn vocabulary(&self) -> &Arc<Vocabulary> {
        &self.vocabulary
    }

    /// Returns the grammar's entry, which is new and not compiled yet if the cache lacked it.
    pub(super) fn entry(&self, grammar: &Grammar) -> Arc<Entry> {
        let mut entries = lock(&self.entries);
        let known = entries
            .iter()
            .position(|entry| entry.grammar == *grammar)
            .and_then(|place| entries.remove(place));
        let entry = known.unwrap_or_else(|| {
            Arc::new(Entry {
                vocabulary: Arc::clone(&self.vocabulary),
                grammar: grammar.clone(),
                start: OnceLock::new(),
                waiting: Mutex::default(),
            })
        });
        let mut bytes = grammar.source.len();
        entries.truncate(MAX_GRAMMARS - 1);
        entries.retain(|older| {
            bytes += older.grammar.source.len();
            bytes <= MAX_SOURCE_BYTES
        });
        entries.push_front(Arc::clone(&entry));
        entry
    }
}

impl Entry {
    pub fn is_compiled(&self) -> bool {
        self.start.get().is_some()
    }

    /// Runs `task` once the grammar has been compiled. However many tasks wait, compiling takes one thread.
    pub fn when_compiled(self: Arc<Self>, task: Task) -> Result<(), String> {
        let mut waiting = lock(&self.waiting);
        if self.is_compiled() {
            return CHEAP_MASKS.run(task);
        }
        if waiting.is_empty() {
            let entry = Arc::clone(&self);
            COMPILING.run(Box::new(move || {
                entry
                    .start
                    .get_or_init(|| Matcher::compile(&entry.vocabulary, &entry.grammar).map(Mutex::new));
                let waiting = std::mem::take(&mut *lock(&entry.waiting));
                for task in waiting {
                    task();
                }
            }))?;
        }
        waiting.push(task);
        Ok(())
    }

    /// Returns a matcher at the start of the grammar, which must have been compiled.
    pub fn matcher(&self) -> Result<Matcher, String> {
        self.start.wait().as_ref().map(|start| lock(start).fork()).map_err(String::clone)
    }
}
