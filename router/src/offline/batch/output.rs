//! Where a batch's answers end up. A file is replaced at once by a complete one, and a stream gets each line in turn.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use pypto_common::OrRefuse;

use super::journal::Journal;

/// Linux follows no more links than this.
const MAX_LINKS: usize = 40;

pub enum Output {
    /// The path is not a link, so a link to it survives and every name for it leads to one journal.
    File(PathBuf),
    /// This is a pipe, a device, or a descriptor such as `/dev/stdout`.
    Stream {
        path: PathBuf,
        /// It is opened for the first answer, since opening a pipe just to try it would end its reader.
        file: Option<File>,
        written: u64,
    },
}

impl Output {
    /// Finds out now what would otherwise fail after all the work.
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

    /// The usual folder for temporary files is often in memory, so it is the second choice.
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

    /// The journal has every answer, and is removed once the output has them too.
    pub fn finish(self, journal: Journal) -> Result<()> {
        if let Self::File(path) = self {
            // The journal's lock covers this name too, so what a killed run left under it is overwritten.
            let draft = path.with_added_extension("journal.tmp");
            let replaced = write_draft(&journal, &draft, &path).and_then(|()| Ok(replace(&path, &draft)?));
            fs::remove_file(draft).ok();
            replaced.with_context(|| cannot_write(&path))?;
        }
        journal.remove();
        Ok(())
    }
}

fn write_draft(journal: &Journal, draft: &Path, output: &Path) -> Result<()> {
    let mut file = BufWriter::new(File::create(draft)?);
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

fn replace(output: &Path, draft: &Path) -> io::Result<()> {
    match fs::rename(draft, output) {
        // A file that is mounted by itself, as into a container, can only be written in place.
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            let mut file = File::create(output)?;
            io::copy(&mut File::open(draft)?, &mut file)?;
            file.sync_all()
        }
        renamed => renamed.map(|()| sync_folder_of(output)),
    }
}

/// Makes a file's name outlast a loss of power, on the file systems that can.
pub fn sync_folder_of(path: &Path) {
    File::open(folder_of(path)).and_then(|folder| folder.sync_all()).ok();
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write --output {}", path.display())
}
