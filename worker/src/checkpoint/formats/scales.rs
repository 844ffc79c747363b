//! The tensor of scales that lies beside a quantized matrix.

use std::io;
use std::ops::Range;

use anyhow::{Result, bail, ensure};
use pypto_kernels::Storage;
use safetensors::Dtype;

use crate::checkpoint::{Checkpoint, Stored};

/// These are the names that compressed-tensors and msModelSlim, Qwen's FP8, and DeepSeek give it.
pub const SCALE_NAMES: [&str; 3] = ["weight_scale", "weight_scale_inv", "scale"];

#[derive(Clone)]
pub struct Scales {
    name: String,
    stored: Stored,
}

impl Scales {
    pub fn take(checkpoint: &mut Checkpoint, module: &str) -> Result<Self> {
        let names = SCALE_NAMES.map(|name| format!("{module}.{name}"));
        let Some(name) = names.iter().find(|name| checkpoint.has(name)) else {
            bail!(
                "the scale of the quantized tensor {module}.weight is missing from {}; expected one of {}",
                checkpoint.dir.display(),
                names.join(", ")
            )
        };
        let stored = checkpoint.take_stored(name)?;
        ensure!(
            [Dtype::F32, Dtype::BF16, Dtype::F16, Dtype::F8_E8M0].contains(&stored.dtype),
            "{}; expected F32, BF16, F16 or F8_E8M0",
            stored.describe_type(name)
        );
        Ok(Self { name: name.clone(), stored })
    }

    /// Tells whether each scale is only an exponent of two.
    pub fn are_exponents(&self) -> bool {
        self.stored.dtype == Dtype::F8_E8M0
    }

    pub fn count(&self) -> usize {
        self.stored.elements()
    }

    pub fn check_shape(&self, shapes: &[&[usize]]) -> Result<()> {
        self.stored.check_shape(&self.name, shapes)
    }

    pub fn read(&self, range: Range<usize>) -> io::Result<Vec<f32>> {
        match self.stored.element() {
            Some(element) => {
                let mut scales = vec![0.0; range.len()];
                element.read_floats(&self.stored, range.start, &mut scales)?;
                Ok(scales)
            }
            None => {
                let mut exponents = vec![0; range.len()];
                self.stored.read(range.start, &mut exponents)?;
                Ok(exponents.into_iter().map(e8m0).collect())
            }
        }
    }
}

fn e8m0(exponent: u8) -> f32 {
    match exponent {
        0 => f32::MIN_POSITIVE / 2.0,
        255 => f32::NAN,
        _ => f32::from_bits(u32::from(exponent) << 23),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_edges_of_e8m0_are_as_specified() {
        assert!(e8m0(255).is_nan());
        assert_eq!(
            [0, 127, 254].map(|byte| f64::from(e8m0(byte))),
            [-127, 0, 127].map(|power| 2_f64.powi(power))
        );
    }
}
