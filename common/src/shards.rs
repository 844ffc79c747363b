//! The index of a checkpoint that is stored in several files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use serde::Deserialize;

use crate::files::read_json;

pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// The names of the files that the index at `path` lists.
pub fn read_index(path: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    Ok(read_json::<Index>(path)?.weight_map.into_values().collect())
}
