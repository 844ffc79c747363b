//! Says which tokens a grammar allows next, with llguidance.
//!
//! The worker that samples follows the grammar, since it alone knows the last token when steps overlap.
//! The router starts the same [`Guide`] once beforehand, so that a bad grammar never gets that far.

mod guide;
mod vocabulary;

pub use llguidance::regex_to_lark;

pub use self::guide::{Guide, Mask};
pub use self::vocabulary::Vocabulary;

/// How the error of a sequence starts when its own grammar is the cause.
pub const FAILED: &str = "the grammar failed";
