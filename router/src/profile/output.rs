//! Where a trace and its fragments lie, and how the fragments are merged into the trace.

use std::fmt;
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use pypto_common::{OrRefuse, refuse};
use serde::Deserialize;
use serde::de::IgnoredAny;
use tempfile::NamedTempFile;

#[derive(Clone)]
pub struct TraceOutput {
    trace: PathBuf,
    pub(super) fragments: PathBuf,
}

pub struct Merged {
    events: usize,
    fragments: usize,
    broken_lines: usize,
    trace: PathBuf,
}

impl TraceOutput {
    /// `path` is a folder, or the trace itself if it ends in `.json`.
    pub fn new(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path).with_context(|| format!("the path {path:?}")).or_refuse()?;
        if path.extension().is_some_and(|extension| extension == "json") {
            Ok(Self { fragments: path.with_added_extension("fragments"), trace: path })
        } else {
            Ok(Self { trace: path.join("trace.json"), fragments: path.join("fragments") })
        }
    }

    /// Makes the folders and tries them. What an earlier run left stays, since it may have crashed unmerged.
    pub(super) fn prepare(&self) -> Result<()> {
        ensure!(!self.trace.is_dir(), "{} is a folder", self.trace.display());
        fs::create_dir_all(&self.fragments)
            .and_then(|()| tempfile::tempfile_in(&self.fragments))
            .with_context(|| format!("cannot write in {}", self.fragments.display()))?;
        self.temporary_file().map(drop)
    }

    /// Removes the last recording's fragments. No other process records here while the returned file is open.
    pub(super) fn claim(&self) -> Result<File> {
        self.prepare()?;
        let folder = File::open(&self.fragments)?;
        // Any other error is a file system without locks.
        if let Err(TryLockError::WouldBlock) = folder.try_lock() {
            bail!(
                "another process is recording in {}; use another --profile-output",
                self.fragments.display()
            );
        }
        for path in self.list_fragments()? {
            fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        }
        Ok(folder)
    }

    pub(super) fn create_fragment(&self, pid: u32) -> Result<BufWriter<File>> {
        let path = self.fragments.join(format!("trace.{pid}.jsonl"));
        Ok(BufWriter::new(File::create(&path).with_context(|| format!("cannot write {}", path.display()))?))
    }

    /// Merges the fragments, and replaces the trace atomically. The fragments stay.
    pub fn merge(&self) -> Result<Merged> {
        let paths = self.list_fragments().or_refuse()?;
        if paths.is_empty() {
            refuse!("{} has no trace.PID.jsonl to merge", self.fragments.display());
        }
        let mut merged =
            Merged { events: 0, fragments: paths.len(), broken_lines: 0, trace: self.trace.clone() };
        let mut out = BufWriter::new(self.temporary_file().or_refuse()?);
        out.write_all(br#"{"displayTimeUnit":"ms","traceEvents":["#)?;
        for path in paths {
            merged
                .copy_events(&path, &mut out)
                .with_context(|| format!("cannot merge {}", path.display()))?;
        }
        let finish = || {
            out.write_all(b"\n]}\n")?;
            anyhow::Ok(out.into_inner()?.persist(&self.trace)?)
        };
        finish().with_context(|| format!("cannot write {}", self.trace.display()))?;
        Ok(merged)
    }

    /// Makes a file that can be renamed to become the trace.
    fn temporary_file(&self) -> Result<NamedTempFile> {
        let folder = self.trace.parent().expect("the path is absolute");
        let file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
        file.with_context(|| format!("cannot write {}", self.trace.display()))
    }

    fn list_fragments(&self) -> Result<Vec<PathBuf>> {
        let paths = fs::read_dir(&self.fragments)
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>, _>>());
        let mut paths = paths.with_context(|| format!("cannot read {}", self.fragments.display()))?;
        let is_fragment = |name: &str| name.starts_with("trace.") && name.ends_with(".jsonl");
        paths.retain(|path| path.file_name().and_then(|name| name.to_str()).is_some_and(is_fragment));
        paths.sort();
        Ok(paths)
    }
}

impl Merged {
    fn copy_events(&mut self, fragment: &Path, out: &mut impl Write) -> Result<()> {
        #[derive(Deserialize)]
        struct AnyEvent {
            #[serde(rename = "ph")]
            _phase: IgnoredAny,
        }
        for line in BufReader::new(File::open(fragment)?).split(b'\n') {
            let line = line?;
            match str::from_utf8(&line).map(|line| line.trim_start_matches('\u{feff}').trim()) {
                Ok("") => {}
                Ok(line) if line.starts_with('{') && serde_json::from_str::<AnyEvent>(line).is_ok() => {
                    write!(out, "{}\n{line}", if self.events > 0 { "," } else { "" })?;
                    self.events += 1;
                }
                _ => self.broken_lines += 1,
            }
        }
        Ok(())
    }
}

impl fmt::Display for Merged {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { events, fragments, broken_lines, trace } = self;
        write!(out, "Merged {events} events from {fragments} fragments into {}", trace.display())?;
        if *broken_lines > 0 {
            write!(out, " (broken lines skipped: {broken_lines})")?;
        }
        Ok(())
    }
}
