//! Checkpoints from msModelSlim, Ascend's quantizer. A description beside the shards gives each tensor's kind.
//!
//! A calibrated layer stores its weights' scales multiplied by its input's, and its bias as integers with the
//! input's offset mixed in. Both are taken apart here, so that every device sees an ordinary int8 layer.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use pypto_common::files::read_json;
use pypto_common::shards::{MSMODELSLIM_DESCRIPTION, MSMODELSLIM_INDEX, MSMODELSLIM_WEIGHTS, NamePattern};
use pypto_kernels::{Calibration, Storage};
use safetensors::Dtype;
use serde_json::Value;

use super::file::Stored;
use super::{Checkpoint, Tensor, indexed_shards};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Float,
    Dynamic,
    Static,
    /// Stored in both ways. It runs as a dynamic one.
    Mixed,
}

#[derive(Debug)]
pub struct Description {
    kinds: BTreeMap<String, Kind>,
}

fn files(dir: &Path, pattern: NamePattern) -> BTreeSet<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let fits = |name: &str| pattern.fits(name);
    entries.filter(|entry| entry.file_name().to_str().is_some_and(fits)).map(|entry| entry.path()).collect()
}

fn description_path(dir: &Path) -> Option<PathBuf> {
    files(dir, MSMODELSLIM_DESCRIPTION).pop_first()
}

/// Then config.json has nothing to say about quantization, whatever it holds.
pub fn is_msmodelslim(dir: &Path) -> bool {
    description_path(dir).is_some()
}

/// Empty unless the folder has shards with msModelSlim's names.
pub fn shard_paths(dir: &Path) -> Result<BTreeSet<PathBuf>> {
    match files(dir, MSMODELSLIM_INDEX).first() {
        Some(index) => indexed_shards(dir, index),
        None => Ok(files(dir, MSMODELSLIM_WEIGHTS)),
    }
}

impl Description {
    pub fn read(dir: &Path, tensors: &BTreeMap<String, Stored>) -> Result<Option<Self>> {
        let Some(path) = description_path(dir) else { return Ok(None) };
        let (described, path): (BTreeMap<String, Value>, _) = (read_json(&path)?, path.display());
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
    /// For each output, the product of the input's scale and its own.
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

    /// It reads those rows of `weight` at their whole width.
    pub fn bias(&self, weight: &Stored, rows: Range<usize>) -> Result<Vec<f32>> {
        let mut bytes = vec![0; weight.shape[1]];
        rows.map(|row| {
            weight.read(row * bytes.len(), &mut bytes)?;
            let sum: i32 = bytes.iter().map(|byte| i32::from(byte.cast_signed())).sum();
            let steps = f64::from(self.integer_bias[row]) + f64::from(self.input.offset) * f64::from(sum);
            Ok(steps as f32 * self.products[row])
        })
        .collect()
    }
}

impl Checkpoint {
    pub fn is_msmodelslim(&self) -> bool {
        self.description.is_some()
    }

    /// The part of an int8 layer that is msModelSlim's own. A dynamic one keeps its `weight_scale` for the caller.
    pub(super) fn take_calibrated(&mut self, module: &str, rows: usize) -> Result<Option<Calibrated>> {
        let Some(description) = &self.description else { return Ok(None) };
        let (name, kinds) = (|end: &str| format!("{module}.{end}"), &description.kinds);
        let kind = kinds.get(&name("weight")).copied().unwrap_or(Kind::Float);
        ensure!(kind != Kind::Float, "tensor {module}.weight is I8, but is not described as quantized");
        if self.has(&name("weight_offset")) {
            let offsets = self.take(&name("weight_offset"), &[&[rows, 1], &[rows], &[1]], true)?.read()?;
            ensure!(
                offsets.iter().all(|&offset| offset == 0.0),
                "unsupported quantization: {module}.weight_offset is not zero, but weights must be symmetric"
            );
        }
        if kind == Kind::Dynamic {
            return Ok(None);
        }

        let mut number = |end| anyhow::Ok(self.take(&name(end), &[&[1], &[]], true)?.read()?[0]);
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
        // They repeat what those two hold.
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

    /// The low 32 bits of each element of a vector.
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
    pub(super) fn has_smoothing_bias(&self, module: &str) -> bool {
        self.is_msmodelslim() && self.has(&format!("{module}.bias"))
    }

    /// An RMS norm's weights, and the bias that smoothing may have given it.
    pub fn norm(&mut self, module: &str, len: usize) -> Result<NormTensors> {
        let mut module = module.to_owned();
        // Older releases keep the original weights, and put the smoothed ones a level down.
        if self.is_msmodelslim() && self.has(&format!("{module}.module.weight")) {
            self.tensors.remove(&format!("{module}.weight"));
            module += ".module";
        }
        let bias = self.has_smoothing_bias(&module).then(|| self.vector(&format!("{module}.bias"), len));
        Ok(NormTensors { weights: self.vector(&format!("{module}.weight"), len)?, bias: bias.transpose()? })
    }
}

pub struct NormTensors {
    pub weights: Tensor,
    pub bias: Option<Tensor>,
}
