//! Structured output (guided decoding): says which tokens a grammar allows next, with llguidance.
//!
//! The worker that samples follows the grammar, since it alone knows the last token when steps overlap.
//! The router compiles a grammar once beforehand, so that a bad one never reaches a worker.

mod cache;
mod guide;
mod matcher;
mod threads;
mod vocabulary;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use llguidance::regex_to_lark;

pub use self::cache::GrammarCache;
pub use self::guide::Guide;
pub use self::matcher::{Mask, Matcher};
pub use self::threads::{STACK_BYTES, processor_time};
pub use self::vocabulary::Vocabulary;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
