//! Where log lines go: to standard error, or to a file for each process.
//!
//! A worker logs JSON to its standard error, which is a pipe to the router. The router reads it back
//! and writes it to that rank's [`Log`], so the file outlives the worker.

mod file;
mod record;

use std::fmt;
use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::{Context as _, Result};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

use self::file::LogFile;
pub use self::record::{Format, Record};

#[derive(Clone, Debug)]
pub struct LogSettings {
    pub format: Format,
    /// A folder, and the most that one file in it may hold.
    pub files: Option<(PathBuf, u64)>,
}

/// The log of one process.
pub struct Log {
    pub process: String,
    format: Format,
    file: Option<Mutex<LogFile>>,
}

impl Log {
    pub fn stderr(process: String, format: Format) -> Self {
        Self { process, format, file: None }
    }

    pub fn open(process: String, settings: &LogSettings) -> Result<Self> {
        let Some((dir, max_bytes)) = &settings.files else {
            return Ok(Self::stderr(process, settings.format));
        };
        let path = dir.join(format!("{process}.log"));
        let file = std::fs::create_dir_all(dir).and_then(|()| LogFile::open(path.clone(), *max_bytes));
        let file = file.with_context(|| format!("--log-dir: cannot write {}", path.display()))?;
        Ok(Self { process, format: settings.format, file: Some(Mutex::new(file)) })
    }

    /// A line that the file does not take, as on a full disk, goes to standard error.
    pub fn write(&self, record: &Record, also_to_stderr: bool) {
        let line = record.line(self.format);
        let filed = self
            .file
            .as_ref()
            .is_some_and(|file| file.lock().is_ok_and(|mut file| file.write(&line).is_ok()));
        if also_to_stderr || !filed {
            let mut stderr = std::io::stderr().lock();
            // A progress bar may be on the line. It draws itself again.
            let erase = if stderr.is_terminal() { "\r\x1b[K" } else { "" };
            let _ = stderr.write_all([erase, &line].concat().as_bytes());
        }
    }

    /// Makes this the log of the running process.
    pub fn install(self) {
        tracing_subscriber::registry()
            .with(self)
            .with(Targets::new().with_target("pypto", Level::INFO))
            .init();
    }
}

impl<S: Subscriber> Layer<S> for Log {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let mut record = Record::now(event.metadata().level().as_str(), &self.process, String::new());
        event.record(&mut record);
        // Whoever started the server watches standard error for its start, its faults and its end.
        self.write(&record, record.request_id.is_none());
    }
}

/// Displays a byte count in KiB, MiB or GiB.
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.0 as f64 / f64::from(1 << 20) {
            mib if mib < 1.0 => write!(formatter, "{:.1} KiB", mib * 1024.0),
            mib if mib < 1024.0 => write!(formatter, "{mib:.1} MiB"),
            mib => write!(formatter, "{:.2} GiB", mib / 1024.0),
        }
    }
}
