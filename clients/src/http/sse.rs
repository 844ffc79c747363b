//! Reads the server-sent events (SSE) of a streamed response, and notes when each arrived.

use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use eventsource_stream::{EventStreamError, Eventsource};
use futures_util::{Stream, StreamExt, stream};
use reqwest::Response;
use reqwest::header::CONTENT_TYPE;

use super::{HttpError, MAX_BYTES};

pub enum Event<'a> {
    Json(&'a str),
    /// The server has sent `[DONE]`, with which OpenAI's API ends a stream.
    Done,
}

/// What has been read from the network. The parser's input records it, and the parser's caller reads it.
struct Received {
    /// When the latest bytes arrived. Events that arrive together share this time, however long each takes to handle.
    at: Instant,
    bytes_since_event: usize,
}

pub fn is_event_stream(response: &Response) -> bool {
    response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}

/// Calls `on_event` with each event and the time at which its last byte arrived, until it breaks or the body ends.
pub async fn read_events(
    response: Response,
    on_event: impl FnMut(Event, Instant) -> Result<ControlFlow<()>>,
) -> Result<()> {
    let chunks = stream::try_unfold(response, |mut response| async {
        let chunk = response.chunk().await.map_err(HttpError::from_body)?;
        Ok(chunk.map(|bytes| (bytes, response)))
    });
    parse_events(chunks, on_event).await
}

async fn parse_events<B: AsRef<[u8]> + From<&'static [u8]>>(
    chunks: impl Stream<Item = Result<B>>,
    mut on_event: impl FnMut(Event, Instant) -> Result<ControlFlow<()>>,
) -> Result<()> {
    let received = Mutex::new(Received { at: Instant::now(), bytes_since_event: 0 });
    let lock = || received.lock().expect("nothing panics while it holds this lock");
    let chunks = chunks.map(|chunk| {
        let chunk = chunk?;
        let mut received = lock();
        received.at = Instant::now();
        received.bytes_since_event += chunk.as_ref().len();
        ensure!(
            received.bytes_since_event <= MAX_BYTES,
            "an event of the stream is over {} MiB",
            MAX_BYTES >> 20
        );
        Ok(chunk)
    });
    // The parser panics on input that starts with a byte-order mark, and drops a last event that lacks its blank line.
    let blank_line = || stream::iter([Ok(B::from(b"\n\n"))]);
    let mut events = pin!(blank_line().chain(chunks).chain(blank_line()).eventsource());

    while let Some(event) = events.next().await {
        let event = match event {
            Ok(event) => event,
            Err(EventStreamError::Transport(error)) => return Err(error),
            Err(EventStreamError::Utf8(_)) => bail!("the stream is not UTF-8"),
            Err(EventStreamError::Parser(_)) => bail!("the stream is not server-sent events"),
        };
        let arrived = {
            let mut received = lock();
            received.bytes_since_event = 0;
            received.at
        };
        let event = match event.data.trim_ascii() {
            "" => continue,
            "[DONE]" => Event::Done,
            json => Event::Json(json),
        };
        if on_event(event, arrived)?.is_break() {
            break;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn parse(chunks: &[&[u8]]) -> Result<Vec<(String, Instant)>> {
        let mut events = Vec::new();
        let chunks = stream::iter(chunks).map(|chunk| Ok(chunk.to_vec()));
        let parsing = parse_events(chunks, |event, arrived| {
            let data = match event {
                Event::Json(json) => json,
                Event::Done => "done",
            };
            events.push((data.to_owned(), arrived));
            Ok(ControlFlow::Continue(()))
        });
        parsing.now_or_never().expect("all chunks are ready")?;
        Ok(events)
    }

    #[test]
    fn a_stream_reads_the_same_wherever_it_is_cut() {
        let body = "\u{feff}: ping\r\n\r\ndata:\"中\\n\"\r\n\r\ndata:\n\ndata: [DONE]".as_bytes();
        for cut in 0..body.len() {
            let events = parse(&[&body[..cut], &body[cut..]]).unwrap();
            let data: Vec<_> = events.iter().map(|(data, _)| data).collect();
            assert_eq!(data, ["\"中\\n\"", "done"]);
        }
    }

    #[test]
    fn events_that_arrive_together_share_their_time() {
        let events = parse(&[b"data: 1\n\ndata: 2\n\ndata: ", b"3\n\n"]).unwrap();
        assert_eq!(events[0].1, events[1].1);
        assert!(events[1].1 < events[2].1);
    }

    #[test]
    fn a_reader_that_breaks_does_not_wait_for_the_end_of_the_body() {
        let chunks = stream::iter([Ok(b"data: [DONE]\n\n".to_vec())]).chain(stream::pending());
        assert!(parse_events(chunks, |_, _| Ok(ControlFlow::Break(()))).now_or_never().is_some());
    }

    #[test]
    fn a_bad_stream_is_an_error() {
        let message = |chunks: &[&[u8]]| parse(chunks).unwrap_err().to_string();
        assert!(message(&[b"data: \xff\n\n"]).contains("not UTF-8"));
        assert!(message(&[b"data: ", &vec![b'a'; MAX_BYTES]]).contains("over 64 MiB"));
    }
}
