//! The lock that lets one process download a blob while the others wait. Like huggingface_hub's, the lock is an
//! `flock`, which ends with its holder.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::cache::{HubCache, create_parent};
use super::client::RemoteFile;
use super::environment;
use crate::monitoring::progress::{Progress, Unit};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Waits for as long as the holder's download advances. Returns nothing if the lock cannot be had, and the
/// caller must then keep to a file of its own.
pub fn acquire(cache: &HubCache, file: &RemoteFile) -> Option<File> {
    let path = cache.lock_file(&file.etag);
    let limit = environment::stall_timeout();
    let label = format!("Waiting for another process to download {}", file.name);
    let mut progress = Progress::new(label, Unit::Bytes);
    let mut bytes = 0;
    let mut advanced = Instant::now();
    let reason = loop {
        match try_lock(&path) {
            Ok(Some(lock)) => return Some(lock),
            Ok(None) => {}
            Err(error) => break error.to_string(),
        }
        let arrived = arrived_bytes(&cache.blobs(), &file.etag);
        if arrived != bytes {
            bytes = arrived;
            advanced = Instant::now();
        } else if advanced.elapsed() > limit {
            break format!("its holder has not advanced for {limit:?}");
        }
        progress.set(bytes.min(file.size), file.size);
        sleep(POLL_INTERVAL);
    };
    tracing::warn!("Going on without the lock {}: {reason}", path.display());
    None
}

fn try_lock(path: &Path) -> io::Result<Option<File>> {
    create_parent(path)?;
    let lock = File::options().write(true).create(true).truncate(false).open(path)?;
    match lock.try_lock() {
        // Some releases of Python's filelock delete the file as they let go, and then it guards nothing.
        Ok(()) if lock.metadata()?.nlink() == 0 => Ok(None),
        Ok(()) => {
            // The group may share the cache. Only the file's owner can allow that, so a failure is ignored.
            let _ = lock.set_permissions(Permissions::from_mode(0o664));
            Ok(Some(lock))
        }
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Returns the bytes of a blob that have arrived. Python downloads into `ETAG.RANDOM.incomplete`, so every file that
/// starts with the ETag counts.
fn arrived_bytes(blobs: &Path, etag: &str) -> u64 {
    let entries = fs::read_dir(blobs).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(&format!("{etag}.")))
        .filter_map(|entry| entry.metadata().ok())
        .map(|found| found.len())
        .sum()
}
