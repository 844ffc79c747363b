//! The worker process: one rank's weights and cache, behind gRPC.
//!
//! `service` takes calls and hands them to the device thread. There `startup` turns a checkpoint into an
//! `executor`, which runs a model (`dense` or `deepseek`) on a device and picks tokens with the `sampler`.
//! `pypto` is another executor, for compiled programs. `convert` shares the checkpoint readers, and needs no worker.

mod blueprint;
mod budget;
mod checkpoint;
mod convert;
mod deepseek;
mod dense;
pub mod doctor;
mod executor;
mod family;
mod pypto;
mod rope;
mod sampler;
mod service;
mod startup;
mod stopwatch;

pub use convert::Conversion;
pub use family::check_config;
pub use service::run;
pub use startup::fusion_names;
