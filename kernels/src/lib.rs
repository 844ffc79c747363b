//! Devices: the things that run a model's operations. [`Device`] is the seam, [`cpu`] implements it.

pub mod cpu;
mod device;
mod matrix;

pub use device::{Attention, CacheShape, Device, Error, Heads, Precision, Result, Rotary, Share, Span};
pub use matrix::{Element, Matrix, Storage};
