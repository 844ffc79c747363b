//! Integers of 4 or 8 bits, packed into 32-bit words, with a scale and a zero point for each group of inputs.
//!
//! | | Codes | Zero points | Scales |
//! |---|---|---|---|
//! | AWQ | `[inputs, outputs*]` | `[groups, outputs*]` | `[groups, outputs]` |
//! | GPTQ | `[inputs*, outputs]` | `[groups, outputs*]` | `[groups, outputs]` |
//! | compressed-tensors | `[outputs, inputs*]` | `[outputs*, groups]`, if it has any | `[outputs, groups]` |
//!
//! A star marks the dimension that is packed.

use anyhow::{Result, bail, ensure};
use safetensors::Dtype;

use crate::checkpoint::coded::{Coded, Grouping, Layout, Number, Packing};
use crate::checkpoint::scales::Scales;
use crate::checkpoint::{Checkpoint, Stored};

/// AWQ and GPTQ give the codes the first of these names, and compressed-tensors the second.
const CODE_NAMES: [&str; 2] = ["qweight", "weight_packed"];

impl Checkpoint {
    pub fn is_packed(&self, module: &str) -> bool {
        CODE_NAMES.iter().any(|end| self.has(&format!("{module}.{end}")))
    }

    pub(in crate::checkpoint) fn take_packed(&mut self, module: &str, shape: [usize; 2]) -> Result<Coded> {
        let Some(packing) = self.declared.packing else {
            bail!(
                "unsupported quantization: {module} is stored as packed integers, but config.json has no \
                 quantization_config for them that this model can be read with"
            )
        };
        let [outputs, inputs] = shape;
        let is_by_rows = packing == Packing::CompressedTensors;
        let [name, scales, zeros, listed] = match is_by_rows {
            true => [CODE_NAMES[1], "weight_scale", "weight_zero_point", "weight_g_idx"],
            false => [CODE_NAMES[0], "scales", "qzeros", "g_idx"],
        }
        .map(|end| format!("{module}.{end}"));

        let words = |count: usize, bits: usize| count.div_ceil(32 / bits);
        let codes_shape = |bits| match packing {
            Packing::Awq => [inputs, words(outputs, bits)],
            Packing::GptqV1 | Packing::GptqV2 => [words(inputs, bits), outputs],
            Packing::CompressedTensors => [outputs, words(inputs, bits)],
        };
        let codes = self.take_stored(&name)?;
        let widths = &self.declared.bits;
        let bits = widths.iter().copied().find(|&bits| codes.shape == codes_shape(bits)).unwrap_or(widths[0]);
        check_words(&name, &codes, codes_shape(bits))?;
        self.check_stated_shape(module, shape)?;

        let scales = Scales::take_named(self, &scales)?;
        let [block_rows, group_size] = scales.find_block(&self.declared.blocks, shape, !is_by_rows)?;
        let groups = inputs.div_ceil(group_size);
        let grouping = match self.has(&listed) || self.declared.is_reordered && groups > 1 {
            true => Grouping::listed(self.indices(&listed, &[inputs])?.read_below(groups)?, group_size),
            false => Grouping::Even(group_size),
        };

        let layout = if !is_by_rows {
            let stored = self.take_stored(&zeros)?;
            check_words(&zeros, &stored, [groups, words(outputs, bits)])?;
            Layout::Columns { packing, zeros: stored }
        } else if self.has(&zeros) || self.declared.has_zero_points {
            let stored = self.take_stored(&zeros)?;
            match stored.dtype {
                // Older releases do not pack the zero points.
                Dtype::I8 => stored.check_shape(&zeros, &[&[outputs, groups]])?,
                _ => check_words(&zeros, &stored, [words(outputs, bits), groups])?,
            }
            Layout::Rows { block_rows, zeros: Some(stored) }
        } else {
            Layout::Rows { block_rows, zeros: None }
        };
        let number = if bits == 4 { Number::Uint4 } else { Number::Uint8 };
        Ok(Coded { name, number, codes, scales, groups, grouping, layout })
    }

    /// compressed-tensors also stores the shape that the matrix had before it was packed.
    fn check_stated_shape(&mut self, module: &str, shape: [usize; 2]) -> Result<()> {
        let name = format!("{module}.weight_shape");
        if self.has(&name) {
            let stated = self.indices(&name, &[2])?.read()?;
            ensure!(
                stated == shape.map(|len| len as i64),
                "tensor {name} in {} holds {stated:?}, but config.json implies {shape:?}",
                self.dir.display()
            );
        }
        Ok(())
    }
}

fn check_words(name: &str, stored: &Stored, shape: [usize; 2]) -> Result<()> {
    ensure!(stored.dtype == Dtype::I32, "{}; expected I32", stored.describe_type(name));
    stored.check_shape(name, &[&shape])
}
