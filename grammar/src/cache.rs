//! The grammars that a worker has used last, so that each is compiled once for all its choices and requests.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use pypto_proto::Grammar;

use crate::Vocabulary;
use crate::matcher::Matcher;

const MAX_GRAMMARS: usize = 64;
/// A compiled grammar takes up to about a hundred times the bytes of its source.
const MAX_SOURCE_BYTES: usize = 2 << 20;

pub struct GrammarCache {
    vocabulary: Arc<Vocabulary>,
    /// The one used last comes first.
    entries: Mutex<VecDeque<Arc<Entry>>>,
}

pub(crate) struct Entry {
    vocabulary: Arc<Vocabulary>,
    grammar: Grammar,
    start: OnceLock<Result<Mutex<Matcher>, String>>,
}

impl GrammarCache {
    pub fn new(vocabulary: Arc<Vocabulary>) -> Self {
        Self { vocabulary, entries: Mutex::default() }
    }

    pub fn vocabulary(&self) -> &Arc<Vocabulary> {
        &self.vocabulary
    }

    pub(crate) fn entry(&self, grammar: &Grammar) -> Arc<Entry> {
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

    /// A matcher at the start of the grammar. The first call compiles it.
    pub fn matcher(&self) -> Result<Matcher, String> {
        let start =
            self.start.get_or_init(|| Matcher::compile(&self.vocabulary, &self.grammar).map(Mutex::new));
        start.as_ref().map(|start| lock(start).fork()).map_err(String::clone)
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
