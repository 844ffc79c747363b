//! A log file with rotation by size. When `NAME.log` is full it becomes `NAME.log.1`, and a new one starts.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

pub struct LogFile {
    pub path: PathBuf,
    /// The open file. While there is none, each line tries to open it.
    file: Option<File>,
    max_bytes: u64,
    /// Whether the last line was lost.
    pub is_failing: bool,
}

impl LogFile {
    /// Makes a log that appends to what earlier runs wrote.
    pub fn new(path: PathBuf, max_bytes: u64) -> Self {
        Self { path, file: None, max_bytes, is_failing: false }
    }

    pub fn write(&mut self, line: &str) -> io::Result<()> {
        let written = self.append(line);
        self.is_failing = written.is_err();
        written
    }

    fn append(&mut self, line: &str) -> io::Result<()> {
        // Someone may have moved or deleted the open file.
        let identity = |found: fs::Metadata| (found.dev(), found.ino());
        let at_path = fs::metadata(&self.path).map(identity).ok();
        let kept = self.file.take().filter(|file| file.metadata().map(identity).ok() == at_path);
        let mut file = match kept {
            Some(file) => file,
            None => self.open()?,
        };
        let bytes = file.metadata()?.len();
        if bytes > 0 && bytes + line.len() as u64 > self.max_bytes {
            fs::rename(&self.path, self.path.with_extension("log.1")).or_else(|_| file.set_len(0))?;
            file = self.open()?;
        }
        file.write_all(line.as_bytes())?;
        self.file = Some(file);
        Ok(())
    }

    fn open(&self) -> io::Result<File> {
        if let Some(folder) = self.path.parent() {
            fs::create_dir_all(folder)?;
        }
        File::options().create(true).append(true).open(&self.path)
    }
}
