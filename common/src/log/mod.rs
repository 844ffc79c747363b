//! Where log lines go: to standard error, or to a file for each process.
//!
//! A worker logs JSON to its standard error, which is a pipe to the router. The router reads it back
//! and writes it to that rank's [`Log`], so the file outlives the worker.

mod file;
mod record;
mod stderr;

use std::fmt;
use std::path::PathBuf;
use std::sync::Mutex;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

use self::file::LogFile;
pub use self::record::{Format, Record};

#[derive(Clone, Debug)]
pub struct LogSettings {
    pub format: Format,
    /// The folder of the log files, and the most bytes that one file may hold.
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

    pub fn open(process: String, settings: &LogSettings) -> Self {
        let file = settings.files.as_ref().map(|(folder, max_bytes)| {
            Mutex::new(LogFile::new(folder.join(format!("{process}.log")), *max_bytes))
        });
        Self { process, format: settings.format, file }
    }

    /// Writes a line to the file. A line that no file takes, as on a full disk, goes to standard error.
    pub fn write(&self, record: &Record) {
        if !self.write_to_file(record) {
            stderr::write(&record.line(self.format));
        }
    }

    /// Returns whether this log has a file that took the line.
    pub fn write_to_file(&self, record: &Record) -> bool {
        let Some(Ok(mut file)) = self.file.as_ref().map(Mutex::lock) else { return false };
        let was_failing = file.is_failing;
        let Err(error) = file.write(&record.line(self.format)) else { return true };
        if !was_failing {
            let path = file.path.display();
            let message =
                format!("--log-dir: cannot write {path}: {error}; its lines come here until it can");
            stderr::write(&Record::now("WARN", &self.process, message).line(self.format));
        }
        false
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
        if !self.write_to_file(&record) || record.request_id.is_none() {
            stderr::write(&record.line(self.format));
        }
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
