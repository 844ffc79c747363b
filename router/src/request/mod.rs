//! From what a client asks for to requests that the engine can trust.
//!
//! `body` reads the JSON into an [`Ask`]. An [`Intake`] then fills in defaults, renders, tokenizes,
//! and checks every id and length. Each error names its field.

mod body;
mod defaults;
mod intake;
mod options;

pub use self::body::{Ask, fields};
pub use self::defaults::GenerateConfig;
pub use self::intake::{DEFAULT_MAX_TOKENS, Echo, Intake, Prepared, TextOptions};
pub use self::options::Options;
