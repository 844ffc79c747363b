//! The output folder: whether it may be written to, and writing files so that each is whole or absent.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::statvfs::statvfs;
use pypto_common::log::Bytes;
use pypto_common::refuse;

use super::Conversion;
use crate::checkpoint::Marker;

/// Whichever file is being written has this one name, so that a killed run leaves nothing else behind.
const PARTIAL: &str = ".pypto-partial";

/// A folder that has been looked at, and not touched.
pub struct Folder {
    path: PathBuf,
    marker: Marker,
}

impl Folder {
    pub fn inspect(conversion: &Conversion, fingerprint: u64) -> Result<Self> {
        let (input, path) = (conversion.input.canonicalize()?, resolve(&conversion.output)?);
        let (marker, shown) = (Marker::unfinished(fingerprint), conversion.output.display());
        ensure!(
            !path.starts_with(&input) && !input.starts_with(&path),
            "--output-dir {shown} and --input-dir are the same folder, or one is inside the other"
        );
        if path.exists() {
            let mut names =
                fs::read_dir(&path).with_context(|| format!("cannot list --output-dir {shown}"))?;
            match Marker::read(&path)? {
                None => ensure!(
                    names.all(|entry| entry.is_ok_and(|entry| [PARTIAL, "lost+found"]
                        .iter()
                        .any(|&name| entry.file_name() == name))),
                    "--output-dir {shown} is not empty, and holds no conversion to resume"
                ),
                Some(found) => {
                    let state = if found.complete { "a finished" } else { "an unfinished" };
                    ensure!(
                        conversion.resume,
                        "--output-dir {shown} holds {state} conversion; --resume writes what it lacks"
                    );
                    ensure!(
                        found.continues(&marker),
                        "--output-dir {shown} holds a conversion of another checkpoint, or by another converter"
                    );
                }
            }
        }
        Ok(Self { path, marker })
    }

    pub fn check_space(&self, needed: u64) -> Result<()> {
        let existing = self.path.ancestors().find(|path| path.exists()).unwrap_or(&self.path);
        let disk = statvfs(existing)
            .with_context(|| format!("cannot ask for the space in {}", existing.display()))?;
        let reclaimed = self
            .path
            .join(PARTIAL)
            .metadata()
            .map_or(0, |file| 512 * std::os::unix::fs::MetadataExt::blocks(&file));
        let free = disk.blocks_available().saturating_mul(disk.fragment_size()) + reclaimed;
        ensure!(
            free >= needed,
            "not enough disk space: the conversion needs {}, and {} has {} free",
            Bytes(needed),
            existing.display(),
            Bytes(free)
        );
        Ok(())
    }

    /// Makes the folder, keeps other conversions out of it, and marks it as unfinished.
    pub fn claim(self) -> Result<Claimed> {
        let Self { path, marker } = self;
        let shown = path.display();
        let handle = match fs::create_dir_all(&path).and_then(|()| File::open(&path)) {
            Ok(handle) => handle,
            Err(error) => refuse!("cannot make --output-dir {shown}: {error}"),
        };
        // Some network file systems have no locks, which is no reason to stop.
        if let Err(fs::TryLockError::WouldBlock) = handle.try_lock() {
            refuse!("another conversion is writing to {shown}");
        }
        let claimed = Claimed { path, handle, marker };
        claimed.write_marker()?;
        Ok(claimed)
    }
}

pub struct Claimed {
    path: PathBuf,
    handle: File,
    marker: Marker,
}

impl Claimed {
    /// A new file replaces the name, so nothing is ever written through a link to the input.
    pub fn write(&self, name: &OsStr, fill: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        let (partial, path) = (self.path.join(PARTIAL), self.path.join(name));
        let attempt = || {
            let _ = fs::remove_file(&partial);
            let file = File::create_new(&partial)?;
            fill(&file)?;
            file.sync_all()?;
            fs::rename(&partial, &path)?;
            self.handle.sync_all()
        };
        attempt().with_context(|| format!("cannot make {}", path.display()))
    }

    pub fn write_bytes(&self, name: &OsStr, contents: &[u8]) -> Result<()> {
        self.write(name, |mut file| file.write_all(contents))
    }

    pub fn finish(mut self) -> Result<()> {
        self.marker.complete = true;
        self.write_marker()
    }

    fn write_marker(&self) -> Result<()> {
        self.write_bytes(Marker::FILE.as_ref(), &serde_json::to_vec_pretty(&self.marker)?)
    }
}

/// Does what `canonicalize` does, for a path whose end need not exist.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    let mut resolved = PathBuf::new();
    for component in std::path::absolute(path)?.components() {
        match component {
            Component::ParentDir => drop(resolved.pop()),
            other => resolved.push(other),
        }
        resolved = resolved.canonicalize().unwrap_or(resolved);
    }
    Ok(resolved)
}
