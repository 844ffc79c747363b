//! A folder of safetensors shards. A layer *takes* each tensor that it needs, which checks its type
//! and shape from the headers. The data is read only when the whole checkpoint has passed.

mod coded;
mod file;
mod fingerprint;
mod formats;
mod indices;
mod marker;
mod scales;
mod shards;
mod submatrix;
mod tensor;
mod weight;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

pub use self::file::Stored;
pub use self::fingerprint::Digest;
pub use self::formats::Declared;
use self::formats::msmodelslim::Description;
pub use self::indices::Indices;
pub use self::marker::Marker;
pub use self::scales::SCALE_NAMES;
pub use self::tensor::{Tensor, refuse_bad_values};
pub use self::weight::Weight;

pub struct Checkpoint {
    dir: PathBuf,
    /// The tensors that have not been taken yet.
    tensors: BTreeMap<String, Stored>,
    declared: Declared,
    /// Only an msModelSlim checkpoint has a description.
    description: Option<Description>,
    digest: Digest,
}

impl Checkpoint {
    /// `advancing` is called for each file, since on slow storage even the headers take a while.
    pub fn open(dir: &Path, advancing: impl Fn()) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        let digest = Digest::default();
        for path in shards::paths(dir)? {
            advancing();
            for (name, stored) in file::read_header(&path, &digest)? {
                if let Some(other) = tensors.insert(name.clone(), stored) {
                    bail!("tensor {name} is in both {} and {}", other.path().display(), path.display());
                }
            }
        }
        let description = Description::read(dir, &tensors)?;
        digest.add(0, format!("{description:?}").as_bytes());
        Ok(Self { dir: dir.to_owned(), declared: Declared::default(), description, tensors, digest })
    }

    /// Says what the config declares of the matrices' formats, before any is taken.
    pub fn declare(&mut self, declared: Declared) {
        self.digest.add(1, format!("{declared:?}").as_bytes());
        self.declared = declared;
    }

    /// Returns the tensors that nothing has taken yet, by name.
    pub fn remaining(&self) -> &BTreeMap<String, Stored> {
        &self.tensors
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Warns of tensors that nothing has taken, unless `is_redundant` says that checkpoints often have them.
    pub fn warn_of_remaining(&self, is_redundant: impl Fn(&str) -> bool) {
        let unused: Vec<_> = self.tensors.keys().filter(|name| !is_redundant(name)).collect();
        if let Some(first) = unused.first() {
            tracing::warn!("config.json has no use for {} stored tensors, such as {first:?}", unused.len());
        }
    }

    fn take_stored(&mut self, name: &str) -> Result<Stored> {
        self.tensors.remove(name).with_context(|| {
            format!("tensor {name} is missing from {}, though config.json calls for it", self.dir.display())
        })
    }
}
