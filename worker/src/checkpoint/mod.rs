//! A folder of safetensors shards. A model *takes* each tensor that it needs, which checks its type
//! and shape from the headers, and reads the data only when the whole checkpoint has passed.

mod file;
mod linear;
mod quantization;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::hash::Hasher;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use pypto_common::files::{is_present, read_json};
use pypto_kernels::{Element, Storage};
use safetensors::Dtype;
use serde::Deserialize;

use self::file::Stored;
pub use self::linear::LinearTensors;
pub use self::quantization::check_quantization;

pub struct Checkpoint {
    dir: PathBuf,
    /// What has not been taken yet.
    tensors: BTreeMap<String, Stored>,
}

impl Checkpoint {
    /// `advancing` is called for each file, since on slow storage even the headers take a while.
    pub fn open(dir: &Path, advancing: impl Fn()) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for path in shard_paths(dir)? {
            advancing();
            for (name, stored) in file::read_header(&path)? {
                if let Some(other) = tensors.insert(name.clone(), stored) {
                    bail!("tensor {name} is in both {} and {}", other.path().display(), path.display());
                }
            }
        }
        Ok(Self { dir: dir.to_owned(), tensors })
    }

    /// Tells checkpoints apart by the first bytes of every tensor. Call it before taking any.
    pub fn fingerprint(&self, hasher: &mut impl Hasher, advancing: impl Fn()) -> Result<()> {
        for stored in self.tensors.values() {
            let mut sample = [0; 64];
            let len = sample.len().min(stored.shape.iter().product::<usize>() * stored.dtype.bitsize() / 8);
            stored.read(0, &mut sample[..len])?;
            hasher.write(&sample);
            advancing();
        }
        Ok(())
    }

    pub fn vector(&mut self, name: &str, len: usize) -> Result<Tensor> {
        self.take(name, &[&[len]], false)
    }

    /// The weight of the linear layer `module`, with its scales if it is quantized.
    pub fn linear(
        &mut self,
        module: &str,
        [rows, columns]: [usize; 2],
        biased: bool,
    ) -> Result<LinearTensors> {
        let weight = self.take(&format!("{module}.weight"), &[&[rows, columns]], true)?;
        let scales = (weight.element == Element::I8)
            .then(|| {
                self.take(
                    &format!("{module}.weight_scale"),
                    &[&[rows, 1], &[rows], &[1, 1], &[1], &[]],
                    false,
                )
            })
            .transpose()?;
        let bias = biased.then(|| self.vector(&format!("{module}.bias"), rows)).transpose()?;
        Ok(LinearTensors { rows: 0..rows, columns: 0..columns, weight, scales, bias })
    }

    /// The names of the tensors that nothing has taken.
    pub fn leftovers(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    fn take(&mut self, name: &str, shapes: &[&[usize]], may_be_int8: bool) -> Result<Tensor> {
        let stored = self.tensors.remove(name).with_context(|| {
            format!("tensor {name} is missing from {}, though config.json calls for it", self.dir.display())
        })?;
        let place = || format!("tensor {name} in {}", stored.path().display());
        let element = match stored.dtype {
            Dtype::F32 => Element::F32,
            Dtype::F16 => Element::F16,
            Dtype::BF16 => Element::Bf16,
            Dtype::I8 if may_be_int8 => Element::I8,
            other => {
                bail!("{} has the type {other}; expected BF16, F16 or F32, or I8 for a W8A8 weight", place())
            }
        };
        let (actual, expected) = (&stored.shape[..], shapes[0]);
        ensure!(
            shapes.contains(&actual),
            "{} has the shape {actual:?}, but config.json implies {expected:?}",
            place()
        );
        Ok(Tensor { element, stored })
    }
}

fn shard_paths(dir: &Path) -> Result<BTreeSet<PathBuf>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, PathBuf>,
    }
    let (single, index) = (dir.join("model.safetensors"), dir.join("model.safetensors.index.json"));
    if is_present(&single) {
        return Ok([single].into());
    }
    if is_present(&index) {
        return Ok(read_json::<Index>(&index)?.weight_map.values().map(|shard| dir.join(shard)).collect());
    }
    let entries = fs::read_dir(dir).with_context(|| format!("cannot list {}", dir.display()))?;
    let paths: BTreeSet<_> = entries
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| path.extension() == Some("safetensors".as_ref()))
        .collect();
    ensure!(
        !paths.is_empty(),
        "{} has neither model.safetensors nor model.safetensors.index.json; other weight formats are not read",
        dir.display()
    );
    Ok(paths)
}

/// A tensor that has passed its checks.
pub struct Tensor {
    element: Element,
    stored: Stored,
}

impl Tensor {
    pub fn read(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.stored.shape.iter().product()];
        self.element.read_floats(&self.stored, 0, &mut values)?;
        Ok(values)
    }
}
