//! A log file of bounded size. When `NAME.log` is full it becomes `NAME.log.1`, and a new one starts.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

pub struct LogFile {
    path: PathBuf,
    file: File,
    max_bytes: u64,
}

impl LogFile {
    /// Goes on from what earlier runs wrote.
    pub fn open(path: PathBuf, max_bytes: u64) -> io::Result<Self> {
        Ok(Self { file: File::options().create(true).append(true).open(&path)?, path, max_bytes })
    }

    pub fn write(&mut self, line: &str) -> io::Result<()> {
        let found = self.file.metadata()?;
        let is_full = found.len() > 0 && found.len() + line.len() as u64 > self.max_bytes;
        if is_full && fs::rename(&self.path, self.path.with_extension("log.1")).is_err() {
            self.file.set_len(0)?;
        }
        // The second case is a file that someone has deleted.
        if is_full || found.nlink() == 0 {
            *self = Self::open(self.path.clone(), self.max_bytes)?;
        }
        self.file.write_all(line.as_bytes())
    }
}
