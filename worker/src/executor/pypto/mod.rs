//! A forward pass as compiled PyPTO programs, with no model or device beneath it.
//!
//! [`runtime`] is what any bundle of programs needs, and [`qwen3`] is the set of programs for that family.

pub mod qwen3;
mod runtime;
