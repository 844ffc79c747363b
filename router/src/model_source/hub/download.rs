//! Brings one file into the cache. Its bytes gather in a partial file, which outlives a failure so that
//! the next try goes on from there, and become a blob only once their size and hash are right.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Error, Result, bail};

use super::cache::{HubCache, shared_temporary, verify};
use super::client::{HubClient, RemoteFile};
use super::error::HubError;
use super::retry::Backoff;
use super::{checksum, lock};
use crate::monitoring::progress::{Progress, Unit};

const BUFFER_BYTES: usize = 1 << 20;

pub fn download(client: &HubClient, cache: &HubCache, file: &RemoteFile) -> Result<()> {
    let blobs = cache.blobs();
    let unwritable = || format!("cannot write to {}; --download-dir names another cache", blobs.display());
    fs::create_dir_all(&blobs).with_context(unwritable)?;
    let lock = lock::acquire(cache, file);
    if cache.has_blob(file) {
        return cache.link(file);
    }
    if blobs.join(&file.etag).exists() {
        tracing::warn!("The cached {} is damaged, so it is fetched again", file.name);
    }

    let shared = blobs.join(format!("{}.incomplete", file.etag));
    // With no hash to check them by, the bytes of an earlier run cannot be trusted.
    let afresh = !checksum::is_hash(&file.etag);
    let resumed =
        lock.as_ref().map(|_| File::options().write(true).create(true).truncate(afresh).open(&shared));
    if let Some(Ok(output)) = resumed {
        PartialFile { file, path: &shared, output: &output }.complete(client)?;
        cache.add_blob(&shared, file)?;
    } else {
        // The shared file belongs to the lock's holder, or to another user.
        let own =
            shared_temporary(&blobs, &format!("{}.", file.etag), ".incomplete").with_context(unwritable)?;
        PartialFile { file, path: own.path(), output: own.as_file() }.complete(client)?;
        cache.add_blob(own.path(), file)?;
    }
    cache.link(file)
}

struct PartialFile<'a> {
    file: &'a RemoteFile,
    path: &'a Path,
    output: &'a File,
}

impl PartialFile<'_> {
    /// Downloads the rest of the file. A try that gets further than any before it earns new retries, so a poor
    /// connection still finishes.
    fn complete(&self, client: &HubClient) -> Result<()> {
        let mut backoff = Backoff::default();
        let mut furthest = self.len()?;
        while let Err(error) = self.receive(client).and_then(|()| self.check()) {
            if self.len()? > furthest {
                backoff = Backoff::default();
                furthest = self.len()?;
            }
            backoff.pause(&self.file.name, error)?;
        }
        self.output.sync_data().with_context(|| self.unwritable())
    }

    /// Receives the bytes that are missing.
    fn receive(&self, client: &HubClient) -> Result<()> {
        let name = &self.file.name;
        let size = self.file.size;
        if self.len()? >= size {
            return Ok(());
        }
        let (mut response, mut offset) = client.open(self.file, self.len()?)?;
        if offset > 0 {
            tracing::info!("Resuming {name} at byte {offset}");
        }
        let mut progress = Progress::new(format!("Downloading {name}"), Unit::Bytes);
        let mut buffer = vec![0; BUFFER_BYTES];
        while offset < size {
            let count = match response.read(&mut buffer) {
                Ok(0) => bail!(HubError::Transfer(format!("it ended at byte {offset} of {size}"))),
                Ok(count) => count,
                Err(error) => {
                    let cause = Error::from(error).root_cause().to_string();
                    bail!(HubError::Transfer(format!("it broke off at byte {offset} of {size}: {cause}")))
                }
            };
            self.output.write_all_at(&buffer[..count], offset).with_context(|| self.unwritable())?;
            offset += count as u64;
            progress.set(offset.min(size), size);
        }
        Ok(())
    }

    /// Reads back what is on the disk, and discards it if it is wrong.
    fn check(&self) -> Result<()> {
        let RemoteFile { name, etag, size, .. } = self.file;
        let unreadable = || format!("cannot read {}", self.path.display());
        if self.len()? == *size && verify(self.path, name, etag).with_context(unreadable)? {
            return Ok(());
        }
        self.output.set_len(0).with_context(|| self.unwritable())?;
        bail!(HubError::Transfer(format!("its bytes do not match the announced size {size} and hash {etag}")))
    }

    fn len(&self) -> Result<u64> {
        Ok(self.output.metadata()?.len())
    }

    fn unwritable(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}
