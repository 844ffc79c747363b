//! Says which tokens a grammar allows next, with llguidance.
//!
//! The worker that samples follows the grammar, since it alone knows the last token when steps overlap.
//! The router compiles it once beforehand, so that a bad grammar never gets that far.

mod cache;
mod guide;
mod matcher;
mod threads;
mod vocabulary;

pub use llguidance::regex_to_lark;

pub use self::cache::GrammarCache;
pub use self::guide::Guide;
pub use self::matcher::{Mask, Matcher};
pub use self::threads::{STACK_BYTES, processor_time};
pub use self::vocabulary::Vocabulary;

/// How the error of a sequence starts when its own grammar is the cause.
pub const FAILED: &str = "the grammar failed";
