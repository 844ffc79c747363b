//! Log lines and the figures in them. All processes write to one stderr, so each line names its own.

use std::fmt;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

/// The target of the line that each request leaves.
pub const REQUESTS: &str = "pypto::requests";

/// Starts logging for the process called `name`, such as `router` or `rank-0`.
pub fn init(name: &'static str, log_requests: bool) {
    let targets = Targets::new()
        .with_target("pypto", Level::INFO)
        .with_target(REQUESTS, if log_requests { Level::INFO } else { Level::WARN });
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .log_internal_errors(false)
        .event_format(Line { name });
    tracing_subscriber::registry().with(lines).with(targets).init();
}

struct Line {
    name: &'static str,
}

impl<S, N> FormatEvent<S, N> for Line
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, context: &FmtContext<S, N>, mut writer: Writer, event: &Event) -> fmt::Result {
        SystemTime.format_time(&mut writer)?;
        write!(writer, " {:5} [{}] ", event.metadata().level(), self.name)?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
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
