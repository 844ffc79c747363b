//! Says which tokens a grammar allows next, with llguidance.
//!
//! The worker that samples follows the grammar, since it alone knows the last token when steps overlap.
//! The router starts the same [`Guide`] once beforehand, so that a bad grammar never gets that far.

mod guide;
mod vocabulary;

pub use self::guide::{Guide, Mask};
pub use self::vocabulary::{MARKERS, Vocabulary};
