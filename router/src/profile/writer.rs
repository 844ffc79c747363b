//! Writes one recording's events, as a file of JSON lines for each process.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::{Context, Result};
use pypto_common::clock::now_us;
use serde_json::{Value, json};

use super::output::TraceOutput;
use super::span::{Process, TraceEvent, Track};
use super::summary::Summary;

/// Events gather for this long, so that recording one wakes nobody. A crash loses no more.
const FLUSH_INTERVAL: Duration = Duration::from_millis(50);
/// A process whose pid another has too is shown under one from here on. Linux has no pid this high.
const FIRST_MADE_UP_PID: u32 = 1 << 22;

pub struct TraceWriter {
    output: TraceOutput,
    _claim: File,
    began_us: i64,
    fragments: HashMap<Process, Fragment>,
    summary: Summary,
}

struct Fragment {
    pid: u32,
    file: BufWriter<File>,
    /// The process's tracks, with the end of the last span on each. An index is a `tid`, less 1.
    tracks: Vec<(Track, i64)>,
}

impl TraceWriter {
    pub fn open(output: &TraceOutput) -> Result<Self> {
        let mut writer = Self {
            _claim: output.claim()?,
            output: output.clone(),
            began_us: now_us(),
            fragments: HashMap::new(),
            summary: Summary::default(),
        };
        writer.fragment(Process::Router)?;
        Ok(writer)
    }

    /// Writes events until all senders have gone, and then merges the trace.
    pub fn run(mut self, events: &Receiver<TraceEvent>) -> Result<Summary> {
        self.record(events).with_context(|| self.output.fragments.display().to_string()).inspect_err(
            |error| {
                tracing::warn!("The trace is cut short, and `trace merge` gives what there is: {error:#}")
            },
        )?;
        let merged = self.output.merge()?;
        tracing::info!("{merged}");
        Ok(self.summary)
    }

    fn record(&mut self, events: &Receiver<TraceEvent>) -> Result<()> {
        self.flush()?;
        while let Ok(first) = events.recv() {
            std::thread::sleep(FLUSH_INTERVAL);
            for event in std::iter::once(first).chain(events.try_iter()) {
                self.write(event)?;
            }
            self.flush()?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        for fragment in self.fragments.values_mut() {
            fragment.file.flush()?;
        }
        Ok(())
    }

    fn write(&mut self, event: TraceEvent) -> Result<()> {
        // The span began in an earlier recording.
        if event.process == Process::Router && event.began_us < self.began_us {
            return Ok(());
        }
        self.summary.add(&event);
        let fragment = self.fragment(event.process)?;
        let pid = fragment.pid;
        let tid = fragment.thread_for(&event)?;
        let TraceEvent { kind, began_us, ended_us, args, .. } = event;
        fragment.write(&json!({
            "name": kind.name, "cat": kind.category, "ph": "X", "ts": began_us, "dur": ended_us - began_us,
            "pid": pid, "tid": tid, "args": args,
        }))
    }

    fn fragment(&mut self, process: Process) -> Result<&mut Fragment> {
        if !self.fragments.contains_key(&process) {
            let (own_pid, name) = match process {
                Process::Router => (std::process::id(), "router".into()),
                Process::Rank { number, pid } => (pid, format!("rank-{number}")),
            };
            let is_taken = self.fragments.values().any(|fragment| fragment.pid == own_pid);
            let pid = if is_taken { FIRST_MADE_UP_PID + self.fragments.len() as u32 } else { own_pid };
            let mut fragment = Fragment { pid, file: self.output.create_fragment(pid)?, tracks: Vec::new() };
            fragment.name("process_name", 0, &name)?;
            self.fragments.insert(process, fragment);
        }
        Ok(self.fragments.get_mut(&process).expect("the fragment was just made"))
    }
}

impl Fragment {
    fn thread_for(&mut self, event: &TraceEvent) -> Result<usize> {
        let wanted = event.kind.track;
        let has_room = |&(track, busy_until): &(Track, i64)| {
            track == wanted && (matches!(track, Track::One(_)) || busy_until <= event.began_us)
        };
        if let Some(index) = self.tracks.iter().position(has_room) {
            self.tracks[index].1 = event.ended_us;
            return Ok(index + 1);
        }
        let (Track::One(name) | Track::AsManyAsNeeded(name)) = wanted;
        self.tracks.push((wanted, event.ended_us));
        self.name("thread_name", self.tracks.len(), name)?;
        Ok(self.tracks.len())
    }

    fn name(&mut self, what: &str, tid: usize, name: &str) -> Result<()> {
        self.write(&json!({"name": what, "ph": "M", "pid": self.pid, "tid": tid, "args": {"name": name}}))
    }

    fn write(&mut self, event: &Value) -> Result<()> {
        serde_json::to_writer(&mut self.file, event)?;
        Ok(self.file.write_all(b"\n")?)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::super::SpanKind;
    use super::*;

    #[test]
    fn ranks_on_other_hosts_stay_apart_though_their_pids_are_the_same() {
        let folder = tempfile::tempdir().unwrap();
        let (sink, events) = std::sync::mpsc::channel();
        for number in 0..2 {
            let process = Process::Rank { number, pid: std::process::id() };
            sink.send(TraceEvent {
                kind: SpanKind::STEP,
                process,
                began_us: 1,
                ended_us: 2,
                args: <_>::default(),
            })
            .unwrap();
        }
        drop(sink);
        TraceWriter::open(&TraceOutput::new(folder.path()).unwrap()).unwrap().run(&events).unwrap();

        let trace: Value = pypto_common::files::read_json(&folder.path().join("trace.json")).unwrap();
        let named =
            trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["name"] == "process_name");
        assert_eq!(named.map(|event| event["pid"].as_u64()).collect::<BTreeSet<_>>().len(), 3);
    }
}
