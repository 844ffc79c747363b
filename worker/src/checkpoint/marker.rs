//! The file that a conversion leaves in its output, which says whether it has finished.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use pypto_common::files::{is_present, read_json};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

/// The Python converter leaves a marker too, of which only `complete` is read.
#[derive(Deserialize, Serialize)]
pub struct Marker {
    #[serde(rename = "pypto_serving_format")]
    version: Option<u32>,
    #[serde(rename = "pypto_serving_source")]
    source: Option<String>,
    pub complete: bool,
}

impl Marker {
    pub const FILE: &str = ".pypto-w8a8-conversion.json";

    /// `fingerprint` is that of the input.
    pub fn unfinished(fingerprint: u64) -> Self {
        Self { version: Some(VERSION), source: Some(format!("{fingerprint:016x}")), complete: false }
    }

    pub fn read(dir: &Path) -> Result<Option<Self>> {
        let path = dir.join(Self::FILE);
        let marker: Option<Self> = is_present(&path).then(|| read_json(&path)).transpose()?;
        let version = marker.as_ref().and_then(|marker| marker.version).unwrap_or(VERSION);
        ensure!(
            version <= VERSION,
            "{} has format {version}, and this release reads up to {VERSION}",
            path.display()
        );
        Ok(marker)
    }

    pub fn continues(&self, other: &Self) -> bool {
        (self.version, &self.source) == (other.version, &other.source)
    }

    pub fn check_finished(dir: &Path) -> Result<()> {
        let Some(marker) = Self::read(dir)?.filter(|marker| !marker.complete) else { return Ok(()) };
        let converter =
            if marker.version.is_some() { "pypto-serving convert" } else { "the script that began it" };
        bail!("{} holds an unfinished conversion; finish it with {converter} and --resume", dir.display())
    }
}
