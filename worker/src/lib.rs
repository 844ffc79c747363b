//! The worker process: one rank's weights and cache, behind gRPC.
//!
//! `service` takes calls and hands them to the device thread. There `startup` turns a checkpoint
//! into an `executor`, which runs a model (`dense`) on a device and picks tokens with the `sampler`.

mod budget;
mod checkpoint;
mod dense;
mod executor;
mod sampler;
mod service;
mod startup;

pub use service::run;
pub use startup::check_config;
