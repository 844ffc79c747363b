//! The journal of a batch: the answers that have finished, in the order in which they did.
//!
//! ```text
//! pypto-serving batch journal 1 IDENTITY
//! CHECKSUM INDEX ok|error OUTPUT-LINE
//! ```
//!
//! A record that is torn or damaged counts as absent, so its line runs again. The run that has the journal holds a
//! lock on it, which ends with the process.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use pypto_common::refuse;

use super::identity::RunIdentity;
use super::line::LineAnswer;
use super::paths::{folder_of, is_same_file, sync_folder_of};

const MAGIC: &str = "pypto-serving batch journal ";
const VERSION: &str = "1 ";
const MAX_HEADER_BYTES: u64 = 64 << 10;

pub struct Journal {
    file: File,
    /// A stream's journal has no path, and only holds the answers that finish before their turn.
    path: Option<PathBuf>,
    /// The identity of the run that began the file.
    earlier: RunIdentity,
    /// A scratch file that has the offset and length of each index's output line, or zeros.
    offsets: File,
    /// The offset at which the last whole record ends.
    end: u64,
    count: u64,
    errors: u64,
}

impl Journal {
    pub fn temporary(folder: &Path) -> Result<Self> {
        let file =
            tempfile::tempfile_in(folder).with_context(|| format!("cannot write in {}", folder.display()))?;
        Self::new(file, folder)
    }

    /// Takes over the journal at `path`, or creates it with the permissions `mode`.
    pub fn open(path: PathBuf, mode: u32) -> Result<Self> {
        let mut journal = Self::new(lock(&path, mode)?, folder_of(&path))?;
        journal.read(&path)?;
        // Only now is the file known to be a journal, which may be removed.
        journal.path = Some(path);
        Ok(journal)
    }

    fn new(file: File, folder: &Path) -> Result<Self> {
        let offsets =
            tempfile::tempfile_in(folder).with_context(|| format!("cannot write in {}", folder.display()))?;
        Ok(Self { file, path: None, earlier: RunIdentity::default(), offsets, end: 0, count: 0, errors: 0 })
    }

    fn read(&mut self, path: &Path) -> Result<()> {
        let cannot_read = || format!("cannot read {}", path.display());
        let mut reader = BufReader::new(self.file.try_clone()?);
        let mut record = Vec::new();
        reader.by_ref().take(MAX_HEADER_BYTES).read_until(b'\n', &mut record).with_context(cannot_read)?;
        let is_ours = record.iter().zip(MAGIC.as_bytes()).all(|(found, expected)| found == expected);
        if is_ours && !record.ends_with(b"\n") {
            return Ok(());
        }
        let identity = record.strip_prefix([MAGIC, VERSION].concat().as_bytes());
        let Some(identity) = identity.and_then(|json| serde_json::from_slice(json).ok()) else {
            refuse!(
                "{} is not a journal that this version can read; move it, or choose another --output",
                path.display()
            )
        };
        self.earlier = identity;
        self.end = record.len() as u64;
        loop {
            record.clear();
            reader.read_until(b'\n', &mut record).with_context(cannot_read)?;
            let Some(whole) = record.strip_suffix(b"\n") else { return Ok(()) };
            self.end += record.len() as u64;
            if let Some((index, is_error, json)) = parse_record(whole)
                && !self.has(index)?
            {
                self.note_last(index, is_error, json).with_context(cannot_read)?;
            }
        }
    }

    /// Refuses a run that could give other answers than those that are here.
    pub fn check(&self, identity: &RunIdentity) -> Result<()> {
        let differences = identity.differences(&self.earlier);
        if self.count > 0 && !differences.is_empty() {
            refuse!(
                "{} has {} answers of an unfinished run that differs in {}; finish that run, choose another --output, \
                 or delete the journal to start again",
                self.name(),
                self.count,
                differences.join(" and ")
            );
        }
        Ok(())
    }

    /// Makes the journal ready for the answers of the run with this `identity`.
    pub fn begin(&mut self, identity: &RunIdentity) -> Result<()> {
        self.check(identity)?;
        if self.count == 0 {
            self.end = 0;
        }
        self.file.set_len(self.end).with_context(|| self.cannot_write())?;
        if self.count == 0 {
            self.write(&format!("{MAGIC}{VERSION}{}\n", serde_json::to_string(identity)?))?;
        }
        match (&self.path, self.count) {
            (None, _) => {}
            (Some(path), 0) => {
                sync_folder_of(path);
                tracing::info!(
                    "Keeping the answers in {}, from which the same command can go on",
                    self.name()
                );
            }
            (Some(_), count) => tracing::info!("Going on from the {count} answers in {}", self.name()),
        }
        Ok(())
    }

    pub fn append(&mut self, index: u64, answer: &LineAnswer) -> Result<()> {
        let checked = format!("{index} {} {}", if answer.is_error { "error" } else { "ok" }, answer.json);
        self.write(&format!("{} {checked}\n", checksum(&checked)))?;
        self.note_last(index, answer.is_error, &answer.json).with_context(|| self.cannot_write())
    }

    /// Makes what has been appended outlast a loss of power.
    pub fn sync(&self) -> Result<()> {
        match self.path {
            Some(_) => self.file.sync_data().with_context(|| self.cannot_write()),
            None => Ok(()),
        }
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn errors(&self) -> u64 {
        self.errors
    }

    pub fn has(&self, index: u64) -> Result<bool> {
        Ok(self.span(index)?.is_some())
    }

    /// Returns the output line at `index`, with its newline.
    pub fn line(&self, index: u64) -> Result<Option<Vec<u8>>> {
        let Some((offset, length)) = self.span(index)? else { return Ok(None) };
        let mut line = vec![0; length as usize];
        self.file.read_exact_at(&mut line, offset).with_context(|| format!("cannot read {}", self.name()))?;
        Ok(Some(line))
    }

    /// Deletes the journal, once its answers are safe elsewhere.
    pub fn remove(mut self) {
        self.count = 0;
    }

    fn write(&mut self, record: &str) -> Result<()> {
        if let Err(error) = self.file.write_all_at(record.as_bytes(), self.end) {
            // If even this fails, the next run passes over the torn record.
            self.file.set_len(self.end).ok();
            return Err(error).context(self.cannot_write());
        }
        self.end += record.len() as u64;
        Ok(())
    }

    /// Indexes the last record of the file, whose output line is `json`.
    fn note_last(&mut self, index: u64, is_error: bool, json: &str) -> io::Result<()> {
        self.count += 1;
        self.errors += u64::from(is_error);
        let length = json.len() as u64 + 1;
        let span = [self.end - length, length].map(u64::to_le_bytes);
        self.offsets.write_all_at(span.as_flattened(), index * size_of_val(&span) as u64)
    }

    fn span(&self, index: u64) -> io::Result<Option<(u64, u64)>> {
        let mut span = [[0; 8]; 2];
        let at = index * size_of_val(&span) as u64;
        match self.offsets.read_exact_at(span.as_flattened_mut(), at) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(None),
            outcome => outcome?,
        }
        let [offset, length] = span.map(u64::from_le_bytes);
        Ok((length > 0).then_some((offset, length)))
    }

    fn name(&self) -> String {
        self.path.as_ref().map_or("a temporary file".into(), |path| path.display().to_string())
    }

    fn cannot_write(&self) -> String {
        format!("cannot write {}", self.name())
    }
}

impl Drop for Journal {
    /// A journal without answers is removed while the lock is still held.
    fn drop(&mut self) {
        if let Some(path) = self.path.as_ref().filter(|_| self.count == 0) {
            fs::remove_file(path).ok();
        }
    }
}

fn lock(path: &Path, mode: u32) -> Result<File> {
    let shown = path.display();
    loop {
        let file =
            OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(mode).open(path);
        let file = file.with_context(|| format!("cannot write {shown}"))?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                bail!("another run is writing the same output, and holds {shown}")
            }
            Err(TryLockError::Error(error)) => bail!("cannot lock {shown}: {error}"),
        }
        // The run that held the lock may have removed the file since it was opened.
        let locked = file.metadata()?;
        if !locked.is_file() {
            refuse!("{shown} is not a journal; move it, or choose another --output");
        }
        if fs::metadata(path).is_ok_and(|named| is_same_file(&named, &locked)) {
            return Ok(file);
        }
    }
}

fn checksum(text: &str) -> String {
    format!("{:.16}", blake3::hash(text.as_bytes()).to_hex())
}

/// Returns a record's index, whether it is an error, and its output line.
fn parse_record(record: &[u8]) -> Option<(u64, bool, &str)> {
    let (sum, checked) = str::from_utf8(record).ok()?.split_once(' ')?;
    let (index, rest) = checked.split_once(' ').filter(|_| sum == checksum(checked))?;
    let (outcome, json) = rest.split_once(' ')?;
    Some((index.parse().ok()?, outcome == "error", json))
}
