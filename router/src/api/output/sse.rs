//! Server-sent events (SSE), of which a streamed response is made.

use axum::body::Bytes;
use serde::Serialize;
use serde_json::Value;

/// A server-sent event, as it is written.
pub struct Event(pub Bytes);

impl Event {
    pub const DONE: Self = Self(Bytes::from_static(b"data: [DONE]\n\n"));
    pub const COMMENT: Self = Self(Bytes::from_static(b":\n\n"));
}

pub fn event(data: impl Serialize) -> Event {
    with_prefix("data: ".into(), &data)
}

/// Returns an event that has its name both in the stream and, as `type`, before its `fields`.
pub fn named_event(name: &str, fields: Value) -> Event {
    #[derive(Serialize)]
    struct Typed<'a> {
        r#type: &'a str,
        #[serde(flatten)]
        fields: Value,
    }
    with_prefix(format!("event: {name}\ndata: "), &Typed { r#type: name, fields })
}

/// Returns the event that has `data` after `prefix`. Compact JSON has no line ends, so it fits on one line of an event.
fn with_prefix(prefix: String, data: &impl Serialize) -> Event {
    let mut bytes = prefix.into_bytes();
    bytes.reserve(256);
    serde_json::to_writer(&mut bytes, data).expect("replies are plain data");
    bytes.extend(b"\n\n");
    Event(bytes.into_boxed_slice().into())
}
