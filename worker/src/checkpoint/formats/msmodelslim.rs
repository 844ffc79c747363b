//! Checkpoints from msModelSlim, Ascend's quantizer. A description beside the shards gives each tensor's kind.
//!
//! A calibrated layer stores its weights' scales multiplied by its input's, and its bias as integers with the
//! input's offset mixed in. Both are taken apart here, so that every device sees an ordinary int8 layer.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use pypto_common::files::read_json;
use pypto_common::shards::MSMODELSLIM_DESCRIPTION;
use pypto_kernels::{Calibration, Storage};
use safetensors::Dtype;
use serde_json::Value;

use crate::checkpoint::{Checkpoint, Stored, shards};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Float,
    Dynamic,
    Static,
    /// The layer is stored in both ways, and runs as a dynamic one.
    Mixed,
}

#[derive(Debug)]
pub struct Description {
    kinds: BTreeMap<String, Kind>,
}

/// Only an msModelSlim checkpoint has a description.
pub fn description_path(dir: &Path) -> Option<PathBuf> {
    shards::matching(dir, MSMODELSLIM_DESCRIPTION).pop_first()
}

impl Description {
    pub fn read(dir: &Path, tensors: &BTreeMap<String, Stored>) -> Result<Option<Self>> {
        let Some(path) = description_path(dir) else { return Ok(None) };
        let described: BTreeMap<String, Value> = read_json(&path)?;
        let path = path.display();
        let mut kinds = BTreeMap::new();
        // The other keys are notes, such as `version`.
        for (name, kind) in described.into_iter().filter(|(name, _)| tensors.contains_key(name)) {
            ensure!(
                !name.contains("rotation"),
                "unsupported quantization: {path} lists {name}, a rotation to be applied at run time"
            );
            let kind = match kind.as_str().unwrap_or_default() {
                "FLOAT" => Kind::Float,
                "W8A8_DYNAMIC" => Kind::Dynamic,
                "W8A8" => Kind::Static,
                "W8A8_MIX" => Kind::Mixed,
                _ => bail!(
                    "unsupported quantization: {path} says that {name} is {kind}; expected FLOAT, W8A8, \
                     W8A8_DYNAMIC or W8A8_MIX"
                ),
            };
            kinds.insert(name, kind);
        }
        Ok(Some(Self { kinds }))
    }
}

/// What a calibrated layer has in place of scales and a bias.
pub struct Calibrated {
    input: Calibration,
    is_static: bool,
    /// For each output, this has the product of the input's scale and its own.
    products: Vec<f32>,
    integer_bias: Vec<i32>,
}

impl Calibrated {
    pub fn calibration(&self) -> Option<Calibration> {
        self.is_static.then_some(self.input)
    }

    pub fn scales(&self, rows: Range<usize>) -> Vec<f32> {
        self.products[rows].iter().map(|product| product / self.input.scale).collect()
    }

    /// Returns the bias of `rows`, unless it is all zero. That takes those rows of `weight` at their whole width.
    pub fn bias(&self, weight: &Stored, rows: Range<usize>) -> io::Result<Option<Vec<f32>>> {
        let mut bias = Vec::with_capacity(rows.len());
        for row in rows {
            let sum: i32 =
                weight.read_rows(&(row..row + 1))?.iter().map(|byte| i32::from(byte.cast_signed())).sum();
            let steps = f64::from(self.integer_bias[row]) + f64::from(self.input.offset) * f64::from(sum);
            bias.push(steps as f32 * self.products[row]);
        }
        Ok(bias.iter().any(|&value| value != 0.0).then_some(bias))
    }
}

impl Checkpoint {
    pub fn is_msmodelslim(&self) -> bool {
        self.description.is_some()
    }

    /// Takes the tensors of an int8 layer that only msModelSlim has. A dynamic layer keeps its scales for the caller.
    pub(super) fn take_calibrated(&mut self, module: &str, rows: usize) -> Result<Option<Calibrated>> {
        let Some(description) = &self.description else { return Ok(None) };
        let name = |end: &str| format!("{module}.{end}");
        let kind = match description.kinds.get(&name("weight")) {
            None if !self.has(&name("deq_scale")) => Kind::Dynamic,
            None | Some(Kind::Float) => {
                bail!("tensor {module}.weight is I8, but is not described as quantized")
            }
            Some(&kind) => kind,
        };
        if self.has(&name("weight_offset")) {
            let offsets = self.numbers(&name("weight_offset"), &[&[rows, 1], &[rows], &[1]])?.read()?;
            ensure!(
                offsets.iter().all(|&offset| offset == 0.0),
                "unsupported quantization: {module}.weight_offset is not zero, but weights must be symmetric"
            );
        }
        if kind == Kind::Dynamic {
            return Ok(None);
        }

        let mut number = |end| anyhow::Ok(self.numbers(&name(end), &[&[1], &[]])?.read()?[0]);
        let input = Calibration { scale: number("input_scale")?, offset: number("input_offset")? };
        ensure!(
            input.scale.is_normal() && input.scale > 0.0 && input.offset.is_finite(),
            "{module}.input_scale is {} and its input_offset {}; expected finite numbers, the scale positive",
            input.scale,
            input.offset
        );
        // An FP16 model has the bits of each float in the low half of an I64.
        let products = self.take_words(&name("deq_scale"), rows, &[Dtype::F32, Dtype::I64, Dtype::U64])?;
        let integer_bias = self.take_words(&name("quant_bias"), rows, &[Dtype::I32])?;
        // These tensors repeat what those two hold.
        for end in ["weight_scale", "bias"] {
            self.tensors.remove(&name(end));
        }
        Ok(Some(Calibrated {
            input,
            is_static: kind == Kind::Static,
            products: products.into_iter().map(f32::from_bits).collect(),
            integer_bias: integer_bias.into_iter().map(u32::cast_signed).collect(),
        }))
    }

    /// Takes the low 32 bits of each element of a vector.
    fn take_words(&mut self, name: &str, len: usize, dtypes: &[Dtype]) -> Result<Vec<u32>> {
        let stored = self.take_stored(name)?;
        ensure!(dtypes.contains(&stored.dtype), "{}; expected {}", stored.describe_type(name), dtypes[0]);
        stored.check_shape(name, &[&[len], &[len, 1]])?;
        let step = stored.dtype.bitsize() / 32;
        let mut words = vec![0_u32; len * step];
        stored.read(0, bytemuck::cast_slice_mut(&mut words))?;
        Ok(words.into_iter().step_by(step).collect())
    }

    /// Smoothing can give a bias to a module that config.json says has none.
    pub fn has_smoothing_bias(&self, module: &str) -> bool {
        self.is_msmodelslim() && self.has(&format!("{module}.bias"))
    }

    /// Returns the module that has a norm's smoothed weights. Older releases keep the original weights, which this
    /// drops, and put the smoothed ones a level down.
    pub fn smoothed_norm(&mut self, module: &str) -> String {
        if self.is_msmodelslim() && self.has(&format!("{module}.module.weight")) {
            self.tensors.remove(&format!("{module}.weight"));
            return format!("{module}.module");
        }
        module.into()
    }
}
