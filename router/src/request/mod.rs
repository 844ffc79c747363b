//! From what a client asks for to requests that the engine can trust.
//!
//! Each API reads its JSON into an [`Ask`]. An [`Intake`] then fills in defaults, renders, tokenizes,
//! and checks every id and length. Each error names its field.

mod ask;
pub mod chat;
pub mod completion;
mod content;
mod defaults;
pub mod format;
mod intake;
pub mod messages;
mod options;
mod prepared;
pub mod responses;
mod seeds;
mod unsupported;

pub use self::ask::{Ask, Prompt, SharedFields, fields};
pub use self::content::seal_thinking;
pub use self::defaults::GenerateConfig;
pub use self::intake::{CheckpointRules, Intake};
pub use self::options::{Options, Stop, check_token};
pub use self::prepared::{Echo, Prepared, TextOptions};
pub use self::seeds::Seeds;
