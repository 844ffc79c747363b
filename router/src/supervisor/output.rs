//! Carries everything that a worker prints into its rank's log, and keeps the last lines.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, PipeWriter, Read};
use std::sync::Arc;

use pypto_common::log::{Log, Record};
use tokio::sync::oneshot;

const LAST_LINES: usize = 8;
/// A longer line is cut into several.
const MAX_LINE_BYTES: u64 = 16 << 10;

/// Returns the pipe for the worker to write to, and its last lines once the pipe has closed.
pub fn capture(log: Arc<Log>) -> io::Result<(PipeWriter, oneshot::Receiver<Vec<String>>)> {
    let ((reader, writer), (finished, last_lines)) = (io::pipe()?, oneshot::channel());
    std::thread::Builder::new().name(format!("log-{}", log.process)).spawn(move || {
        let (mut reader, mut line, mut last) = (BufReader::new(reader), Vec::new(), VecDeque::new());
        while (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|bytes| bytes > 0) {
            // Whatever is not a record comes from a panic or a library.
            let record = serde_json::from_slice(&line).unwrap_or_else(|_| {
                Record::now("WARN", &log.process, String::from_utf8_lossy(&line).trim_end().into())
            });
            log.write(&record);
            if last.len() == LAST_LINES {
                last.pop_front();
            }
            last.push_back(record.message);
            line.clear();
        }
        let _ = finished.send(last.into());
    })?;
    Ok((writer, last_lines))
}
