//! A folder of safetensors shards. A model *takes* each tensor that it needs, which checks its type
//! and shape from the headers, and reads the data only when the whole checkpoint has passed.

pub mod bounds;
mod file;
mod fingerprint;
mod indices;
mod linear;
mod marker;
mod msmodelslim;
mod quantization;
mod scaled;
mod small_floats;
mod window;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use pypto_common::Refusal;
use pypto_common::files::is_present;
use pypto_common::shards::{INDEX_FILE, read_index};
use pypto_kernels::Element;

pub use self::file::Stored;
pub use self::fingerprint::Digest;
pub use self::indices::Indices;
pub use self::linear::LinearTensors;
pub use self::marker::Marker;
use self::msmodelslim::Description;
pub use self::msmodelslim::{NormTensors, is_msmodelslim};
pub use self::quantization::check_quantization;
pub use self::scaled::Scaled;

/// The Python server leaves its own copy of some weights beside the shards.
const PREPACKED: &str = "pypto-deepseek-v4-stacked";

pub struct Checkpoint {
    dir: PathBuf,
    /// What has not been taken yet.
    tensors: BTreeMap<String, Stored>,
    /// Of an msModelSlim checkpoint.
    description: Option<Description>,
    digest: Digest,
}

impl Checkpoint {
    /// `advancing` is called for each file, since on slow storage even the headers take a while.
    pub fn open(dir: &Path, advancing: impl Fn()) -> Result<Self> {
        let (mut tensors, digest) = (BTreeMap::new(), Digest::default());
        for path in shard_paths(dir)? {
            advancing();
            for (name, stored) in file::read_header(&path, &digest)? {
                if let Some(other) = tensors.insert(name.clone(), stored) {
                    bail!("tensor {name} is in both {} and {}", other.path().display(), path.display());
                }
            }
        }
        let description = Description::read(dir, &tensors)?;
        digest.add(0, format!("{description:?}").as_bytes());
        Ok(Self { dir: dir.to_owned(), description, tensors, digest })
    }

    /// What has not been taken yet.
    pub fn contents(&self) -> BTreeMap<String, Stored> {
        self.tensors.clone()
    }

    /// A tensor that has not been taken yet.
    pub fn stored(&self, name: &str) -> Option<&Stored> {
        self.tensors.get(name)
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
        let is_int8 = weight.element == Element::I8;
        let calibrated = if is_int8 { self.take_calibrated(module, rows)? } else { None };
        let biased = (biased || self.has_smoothing_bias(module)) && calibrated.is_none();
        let scales = (is_int8 && calibrated.is_none())
            .then(|| {
                self.take(
                    &format!("{module}.weight_scale"),
                    &[&[rows, 1], &[rows], &[1, 1], &[1], &[]],
                    false,
                )
            })
            .transpose()?;
        let bias = biased.then(|| self.vector(&format!("{module}.bias"), rows)).transpose()?;
        Ok(LinearTensors { rows: 0..rows, columns: 0..columns, weight, scales, bias, calibrated })
    }

    /// The names of the tensors that nothing has taken.
    pub fn leftovers(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub fn warn_of_leftovers(&self, is_redundant: impl Fn(&str) -> bool) {
        let unused: Vec<_> = self.leftovers().filter(|name| !is_redundant(name)).collect();
        if let Some(first) = unused.first() {
            tracing::warn!("config.json has no use for {} stored tensors, such as {first:?}", unused.len());
        }
    }

    fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    fn take_stored(&mut self, name: &str) -> Result<Stored> {
        self.tensors.remove(name).with_context(|| {
            format!("tensor {name} is missing from {}, though config.json calls for it", self.dir.display())
        })
    }

    fn take(&mut self, name: &str, shapes: &[&[usize]], may_be_int8: bool) -> Result<Tensor> {
        let stored = self.take_stored(name)?;
        let Some(element) = stored.element().filter(|&element| may_be_int8 || element != Element::I8) else {
            bail!("{}; expected BF16, F16 or F32, or I8 for a W8A8 weight", stored.describe_type(name))
        };
        stored.check_shape(name, shapes)?;
        Ok(Tensor { name: name.into(), element, stored })
    }
}

fn indexed_shards(dir: &Path, index: &Path) -> Result<BTreeSet<PathBuf>> {
    Ok(read_index(index)?.iter().map(|shard| dir.join(shard)).collect())
}

fn shard_paths(dir: &Path) -> Result<BTreeSet<PathBuf>> {
    // The index of the model that was quantized is often still there.
    let quantized = msmodelslim::shard_paths(dir)?;
    if !quantized.is_empty() {
        return Ok(quantized);
    }
    let (single, index) = (dir.join("model.safetensors"), dir.join(INDEX_FILE));
    if is_present(&single) {
        return Ok([single].into());
    }
    if is_present(&index) {
        return indexed_shards(dir, &index);
    }
    let entries = fs::read_dir(dir).with_context(|| format!("cannot list {}", dir.display()))?;
    let paths: BTreeSet<_> = entries
        .flatten()
        .filter(|entry| !entry.file_name().to_string_lossy().starts_with(PREPACKED))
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

/// Values that no model could have are found only as they are read, often beneath a device.
fn bad_values(complaint: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, complaint)
}

/// Makes a refusal of an error that began as [`bad_values`], since that is still the checkpoint's fault.
pub fn refuse_bad_values(error: anyhow::Error) -> anyhow::Error {
    let is_bad_value =
        error.chain().any(|cause| match (cause.downcast_ref::<io::Error>(), cause.downcast_ref()) {
            (Some(error), _) | (_, Some(pypto_kernels::Error::Io(error))) => {
                error.kind() == io::ErrorKind::InvalidData
            }
            _ => false,
        });
    if is_bad_value { Refusal(format!("{error:#}")).into() } else { error }
}

/// A tensor that has passed its checks.
pub struct Tensor {
    name: String,
    element: Element,
    stored: Stored,
}

impl Tensor {
    pub fn read(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.stored.shape.iter().product()];
        self.element.read_floats(&self.stored, 0, &mut values)?;
        if values.iter().any(|value| value.is_nan()) {
            bail!(bad_values(format!("tensor {} in {} holds NaN", self.name, self.stored.path().display())));
        }
        Ok(values)
    }
}
