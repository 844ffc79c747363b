//! A strict stand-in for Simpler's host runtime, with the three Qwen3 programs built in and computed on
//! the CPU. See docs/testing.md.
//!
//! It shares no code with the binding that it tests: it reads the caller's structs by byte offset. A
//! mistake that the real runtime would let through panics here, which ends the process.

#![allow(unsafe_code, reason = "it is a C library")]

mod api;
mod faults;
mod memory;
mod model;
mod programs;
mod wire;
