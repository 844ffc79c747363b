//! The destination of a batch's answers. A file is replaced at once by a complete one, and a stream gets each line in
//! turn.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use pypto_common::OrRefuse;

use super::journal::Journal;
use super::paths::{folder_of, is_same_file, sync_folder_of};

/// Linux follows no more links than this.
const MAX_LINKS: usize = 40;

pub enum BatchOutput {
    /// The path is not a link, so a link to it survives and every name for it leads to one journal.
    File(PathBuf),
    /// A pipe, a device, or a descriptor such as `/dev/stdout`.
    Stream {
        path: PathBuf,
        /// The stream is opened for the first answer, since opening a pipe just to try it would end its reader.
        file: Option<File>,
        written: u64,
    },
}

impl BatchOutput {
    /// Checks now that `path` can be written, which would otherwise fail after all the work.
    pub fn find(path: &Path, input: &Path) -> Result<Self> {
        let found = Self::check(path, input).with_context(|| cannot_write(path));
        let kind = found.as_ref().err().and_then(|error| error.downcast_ref().map(io::Error::kind));
        match kind {
            Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => found,
            _ => found.or_refuse(),
        }
    }

    fn check(path: &Path, input: &Path) -> Result<Self> {
        let stream = Self::Stream { path: path.into(), file: None, written: 0 };
        match fs::metadata(path) {
            Ok(found) if !found.is_file() && !found.is_dir() => return Ok(stream),
            Ok(found) => {
                ensure!(
                    !fs::metadata(input).is_ok_and(|input| is_same_file(&input, &found)),
                    "it is the input file"
                );
                OpenOptions::new().append(true).open(path)?;
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                ensure!(!path.as_os_str().as_encoded_bytes().ends_with(b"/"), "expected the name of a file");
            }
            Err(error) => bail!(error),
        }
        let mut path = path.to_owned();
        for _ in 0..MAX_LINKS {
            // A descriptor may stand for a file, but whoever holds it would never see a replacement.
            if folder_of(&path).canonicalize()?.starts_with("/proc") {
                fs::metadata(&path)?;
                return Ok(stream);
            }
            let Ok(target) = fs::read_link(&path) else { break };
            path = folder_of(&path).join(target);
        }
        tempfile::tempfile_in(folder_of(&path))?;
        Ok(Self::File(path))
    }

    /// Returns the folder for scratch files. The system's temporary folder is often in memory, so that is the second
    /// choice.
    pub fn scratch_folder(&self) -> PathBuf {
        match self {
            Self::File(path) => folder_of(path).into(),
            Self::Stream { .. } => std::env::temp_dir(),
        }
    }

    pub fn can_resume(&self) -> bool {
        matches!(self, Self::File(_))
    }

    pub fn open_journal(&self) -> Result<Journal> {
        let Self::File(path) = self else { return Journal::temporary(&self.scratch_folder()) };
        // The answers are as private as the file that they are to replace.
        let mode = fs::metadata(path).map_or(0o666, |found| found.mode() & 0o666 | 0o600);
        Journal::open(path.with_added_extension("journal"), mode)
    }

    /// Gives a stream the answers whose turn has come.
    pub fn advance(&mut self, journal: &Journal) -> Result<()> {
        let Self::Stream { path, file, written } = self else { return Ok(()) };
        while let Some(line) = journal.line(*written)? {
            let file = match file {
                Some(file) => file,
                None => file
                    .insert(OpenOptions::new().append(true).open(&path).with_context(|| cannot_write(path))?),
            };
            file.write_all(&line).with_context(|| cannot_write(path))?;
            *written += 1;
        }
        Ok(())
    }

    /// Writes the output from a `journal` that has every answer, and then removes the journal.
    pub fn finish(self, journal: Journal) -> Result<()> {
        if let Self::File(path) = self {
            // The journal's lock covers this name too, so what a killed run left under it is overwritten.
            let temporary = path.with_added_extension("journal.tmp");
            let replaced =
                write_temporary(&journal, &temporary, &path).and_then(|()| Ok(replace(&path, &temporary)?));
            fs::remove_file(temporary).ok();
            replaced.with_context(|| cannot_write(&path))?;
        }
        journal.remove();
        Ok(())
    }
}

fn write_temporary(journal: &Journal, temporary: &Path, output: &Path) -> Result<()> {
    let mut file = BufWriter::new(File::create(temporary)?);
    if let Ok(earlier) = fs::metadata(output) {
        // Some file systems have no permissions to set.
        file.get_ref().set_permissions(earlier.permissions()).ok();
    }
    for index in 0..journal.count() {
        file.write_all(&journal.line(index)?.with_context(|| format!("the journal lacks answer {index}"))?)?;
    }
    file.flush()?;
    Ok(file.get_ref().sync_all()?)
}

fn replace(output: &Path, temporary: &Path) -> io::Result<()> {
    match fs::rename(temporary, output) {
        // A file that is mounted by itself, as into a container, can only be written in place.
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            let mut file = File::create(output)?;
            io::copy(&mut File::open(temporary)?, &mut file)?;
            file.sync_all()
        }
        renamed => renamed.map(|()| sync_folder_of(output)),
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write --output {}", path.display())
}
