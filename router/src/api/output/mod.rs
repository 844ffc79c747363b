//! The parts of a response that several APIs write in the same way.

pub mod envelope;
pub mod error;
pub mod ids;
pub mod logprobs;
pub mod sse;
