//! The tensor of scales that lies beside a quantized matrix.

use std::io;
use std::ops::Range;

use anyhow::{Result, bail, ensure};
use pypto_kernels::Storage;
use safetensors::Dtype;

use super::{Checkpoint, Stored};

/// The outputs and the inputs that share a scale.
pub type Block = [usize; 2];

/// These are the names that compressed-tensors and msModelSlim, Qwen's FP8, and DeepSeek give it.
pub const SCALE_NAMES: [&str; 3] = ["weight_scale", "weight_scale_inv", "scale"];

#[derive(Clone)]
pub struct Scales {
    pub name: String,
    pub stored: Stored,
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
        Self::take_named(checkpoint, name)
    }

    pub fn take_named(checkpoint: &mut Checkpoint, name: &str) -> Result<Self> {
        let stored = checkpoint.take_stored(name)?;
        ensure!(
            [Dtype::F32, Dtype::BF16, Dtype::F16, Dtype::F8_E8M0].contains(&stored.dtype),
            "{}; expected F32, BF16, F16 or F8_E8M0",
            stored.describe_type(name)
        );
        Ok(Self { name: name.into(), stored })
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

    /// Finds which of the `declared` blocks these scales divide a matrix of `shape` into.
    pub fn find_block(&self, declared: &[Block], shape: [usize; 2], is_transposed: bool) -> Result<Block> {
        let counts = |block: &Block| {
            let [rows, columns] = [0, 1].map(|axis| shape[axis].div_ceil(block[axis]));
            if is_transposed { [columns, rows] } else { [rows, columns] }
        };
        let fits = |block: &Block| match self.stored.shape[..] {
            [] if !is_transposed => counts(block) == [1, 1],
            [rows] if !is_transposed => counts(block) == [rows, 1],
            _ => self.stored.shape == counts(block),
        };
        let within = |block: &Block| [0, 1].map(|axis| block[axis].min(shape[axis]));
        let mut fitting = declared.iter().map(within).filter(fits);
        let Some(block) = fitting.next() else {
            bail!(self.stored.describe_shape(&self.name, &counts(&declared[0])))
        };
        if let Some(other) = fitting.find(|&other| other != block) {
            bail!(
                "tensor {} fits blocks of both {block:?} and {other:?}, and the config declares both",
                self.name
            );
        }
        Ok(block)
    }

    pub fn read(&self, range: Range<usize>) -> io::Result<Vec<f32>> {
        let size = self.stored.dtype.bitsize() / 8;
        let mut bytes = vec![0; range.len() * size];
        self.stored.read(range.start * size, &mut bytes)?;
        self.decode(bytes)
    }

    /// Decodes some of the tensor's bytes.
    pub fn decode(&self, bytes: Vec<u8>) -> io::Result<Vec<f32>> {
        let Some(element) = self.stored.element() else { return Ok(bytes.into_iter().map(e8m0).collect()) };
        let mut scales = vec![0.0; bytes.len() / element.bytes()];
        element.read_floats(&bytes, 0, &mut scales)?;
        Ok(scales)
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
