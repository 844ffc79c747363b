//! The kinds of span, under the names that people's scripts look for, and the timing of the router's own.

use pypto_common::clock::now_us;
use serde_json::{Map, Value};

use super::levels::Level;
use super::{is_recording, sink};

#[derive(Clone, Copy, Debug)]
pub struct SpanKind {
    pub(super) name: &'static str,
    pub(super) category: &'static str,
    pub(super) level: Level,
    pub(super) track: Track,
}

/// What a viewer shows as a thread.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Track {
    /// One thread shows spans that follow or contain each other.
    One(&'static str),
    /// Several threads show spans that overlap, which viewers cannot draw on one.
    AsManyAsNeeded(&'static str),
}

impl SpanKind {
    pub const GENERATE: Self = Self::request("cli.generate");
    pub const PREPARE: Self =
        Self { track: Track::AsManyAsNeeded("prepare"), ..Self::request("http.prepare").verbose() };

    pub const SCHEDULE: Self = Self::scheduler("scheduler.schedule");
    pub const WAIT: Self = Self::scheduler("scheduler.wait_worker_output");
    pub const APPLY_RESULT: Self = Self::scheduler("scheduler.process_step_output");
    pub const DELIVER: Self = Self::scheduler("scheduler.deliver").verbose();
    pub(super) const ENCODE: Self = Self::link("scheduler.encode_step");
    pub(super) const DECODE: Self = Self::link("scheduler.decode_result");

    pub(super) const STEP: Self = Self::worker("WorkerProcess.execute_step");
    pub(super) const PREFILL_BATCH: Self = Self::worker("WorkerProcess.batch_prefill");
    pub(super) const DECODE_BATCH: Self = Self::worker("WorkerProcess.batch_decode");

    pub(super) const PREFILL_KERNEL: Self = Self::kernel("kernel.prefill_fwd");
    pub(super) const DECODE_KERNEL: Self = Self::kernel("kernel.decode_fwd");
    pub(super) const SAMPLE_KERNEL: Self = Self::kernel("kernel.greedy_sample_fwd");
    pub(super) const DRAFT_KERNEL: Self = Self::kernel("kernel.draft_fwd");

    pub const fn request(name: &'static str) -> Self {
        Self { name, category: "request", level: Level::EndToEnd, track: Track::AsManyAsNeeded("request") }
    }

    const fn scheduler(name: &'static str) -> Self {
        Self { name, category: "scheduler", level: Level::EndToEnd, track: Track::One("scheduler") }
    }

    const fn link(name: &'static str) -> Self {
        Self { track: Track::AsManyAsNeeded("link"), ..Self::scheduler(name).verbose() }
    }

    const fn worker(name: &'static str) -> Self {
        Self { name, category: "worker", level: Level::EndToEnd, track: Track::One("device") }
    }

    const fn kernel(name: &'static str) -> Self {
        Self { category: "kernel", level: Level::Kernel, ..Self::worker(name) }
    }

    const fn verbose(self) -> Self {
        Self { level: Level::Verbose, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Process {
    Router,
    /// A rank's worker. `pid` is the worker's own, which a process on another host may have too.
    Rank {
        number: usize,
        pid: u32,
    },
}

/// A span that has ended. Its times are on the router's clock.
pub struct TraceEvent {
    pub kind: SpanKind,
    pub process: Process,
    pub began_us: i64,
    pub ended_us: i64,
    pub args: Map<String, Value>,
}

/// A span of the router, which lasts until it is dropped. It is in the trace if a recording was running at both ends.
#[must_use = "a span ends when it is dropped"]
pub struct Span(Option<TraceEvent>);

impl Span {
    pub fn begin(kind: SpanKind) -> Self {
        if !is_recording(kind.level) {
            return Self(None);
        }
        Self(Some(TraceEvent {
            kind,
            process: Process::Router,
            began_us: now_us(),
            ended_us: 0,
            args: Map::new(),
        }))
    }

    /// Adds one of the span's `args`. The value is worked out only if it is recorded.
    pub fn note<T: Into<Value>>(&mut self, name: &str, value: impl FnOnce() -> T) {
        if let Some(event) = &mut self.0 {
            event.args.insert(name.into(), value().into());
        }
    }

    pub fn rename(&mut self, name: &'static str) {
        if let Some(event) = &mut self.0 {
            event.kind.name = name;
        }
    }

    /// Leaves the span out of the trace, because its work turned out to be nothing.
    pub fn discard(mut self) {
        self.0 = None;
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        let Some(event) = self.0.take() else { return };
        let event = TraceEvent { ended_us: now_us(), ..event };
        if let Some(sink) = &*sink() {
            let _ = sink.send(event);
        }
    }
}
