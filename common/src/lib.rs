//! What the router and the workers must agree on, besides the protocol.

pub mod clock;
pub mod files;
pub mod log;
mod refusal;
pub mod shards;

pub use refusal::{OrRefuse, Refusal};
