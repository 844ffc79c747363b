//! Which files of a folder hold the weights.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pypto_common::files::is_present;
use pypto_common::shards::{INDEX_FILE, MSMODELSLIM_INDEX, MSMODELSLIM_WEIGHTS, NamePattern, read_index};

/// The Python server leaves its own copy of some weights beside the shards, under names that start with this.
const PREPACKED: &str = "pypto-deepseek-v4-stacked";

pub fn paths(dir: &Path) -> Result<BTreeSet<PathBuf>> {
    // msModelSlim's files come first, since the index of the model that it quantized is often still there.
    let quantized = match matching(dir, MSMODELSLIM_INDEX).first() {
        Some(index) => indexed(dir, index)?,
        None => matching(dir, MSMODELSLIM_WEIGHTS),
    };
    if !quantized.is_empty() {
        return Ok(quantized);
    }
    let single = dir.join("model.safetensors");
    if is_present(&single) {
        return Ok([single].into());
    }
    let index = dir.join(INDEX_FILE);
    if is_present(&index) {
        return indexed(dir, &index);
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

/// Returns the files of `dir` whose names fit `pattern`.
pub fn matching(dir: &Path, pattern: NamePattern) -> BTreeSet<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let fits = |name: &str| pattern.fits(name);
    entries.filter(|entry| entry.file_name().to_str().is_some_and(fits)).map(|entry| entry.path()).collect()
}

fn indexed(dir: &Path, index: &Path) -> Result<BTreeSet<PathBuf>> {
    Ok(read_index(index)?.iter().map(|shard| dir.join(shard)).collect())
}
