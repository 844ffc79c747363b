//! Devices: the things that run a model's operations. [`Device`] is the seam, [`cpu`] and [`ascend`]
//! implement it.

pub mod ascend;
pub mod cpu;
mod deadline;
pub mod deepseek;
mod device;
pub mod int8;
pub mod lora;
mod matrix;
pub mod offload;
pub mod simpler;

pub use device::{
    Attention, CacheShape, Decoding, Device, Error, Heads, Logits, Precision, Result, Rotary, Share, Span,
    Want,
};
pub use matrix::{Calibration, Element, Matrix, Storage};
