//! The seam between the protocol and whatever computes: an executor turns a step into tokens.

mod draft;
mod idle;
mod ngram;
mod offload;
mod on_device;
mod predict;
mod sequence;
mod sequences;
#[cfg(test)]
mod tests;

use pypto_proto::{Step, StepResult};

pub use self::idle::Idle;
pub use self::on_device::{Model, OnDevice};
pub use self::predict::choose;
pub use self::sequences::Sequences;

pub trait Executor {
    /// An error means that the worker cannot go on. One sequence's failure is part of the result.
    fn step(&mut self, step: Step) -> anyhow::Result<StepResult>;
}
