//! Where an adapter's two files are, and whether a client may name them.

use std::path::{Component, Path, PathBuf};

use anyhow::{Result, ensure};

use crate::error::{RequestError, brief, invalid};

const CONFIG_FILE: &str = "adapter_config.json";
const WEIGHTS_FILE: &str = "adapter_model.safetensors";

/// The paths of an adapter's files, with every link resolved.
pub struct AdapterFiles {
    pub config: PathBuf,
    pub weights: PathBuf,
}

impl AdapterFiles {
    pub fn of(folder: &Path) -> Result<Self> {
        let file = |name| {
            let path = folder.join(name);
            ensure!(path.is_file(), "{} has no file {name}", brief(&folder.to_string_lossy()));
            Ok(path.canonicalize()?)
        };
        Ok(Self { config: file(CONFIG_FILE)?, weights: file(WEIGHTS_FILE)? })
    }

    /// Finds the files at a path from a client, which may be relative to `allowed`. What lies outside that folder gets
    /// the same answer whether or not it exists.
    pub fn inside(allowed: &Path, asked: &str) -> Result<Self, RequestError> {
        let outside = || invalid("lora_path", format!("{:?} is not inside --lora-dir", brief(asked)));
        let is_inside = |path: &Path| path.canonicalize().is_ok_and(|real| real.starts_with(allowed));
        let mut folder = allowed.join(asked);
        // vLLM's clients give paths from the server's working directory.
        if !folder.exists() && is_inside(Path::new(asked)) {
            folder = asked.into();
        }
        let nearest = folder.ancestors().find(|ancestor| ancestor.exists());
        let climbs = !folder.exists() && folder.components().any(|part| part == Component::ParentDir);
        if climbs || !nearest.is_some_and(is_inside) {
            return Err(outside());
        }
        let files =
            Self::of(&folder).map_err(|error| RequestError::NotFound(format!("lora_path: {error}")))?;
        if is_inside(&files.config) && is_inside(&files.weights) { Ok(files) } else { Err(outside()) }
    }
}
