//! The bytes of an answer. They stay charged to their call until the connection has written them.

use axum::body::Bytes;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::Value;

use crate::budget::{Account, Hold};
use crate::error::RequestError;

/// This allows for the allocations that keep a run of bytes in a queue.
const OVERHEAD_BYTES: usize = 256;

/// A server-sent event, as it is written.
pub struct Event(pub Bytes);

impl Event {
    pub const DONE: Self = Self(Bytes::from_static(b"data: [DONE]\n\n"));
    pub const COMMENT: Self = Self(Bytes::from_static(b":\n\n"));
}

pub fn event(data: impl Serialize) -> Event {
    with_head("data: ".into(), &data)
}

/// An event that has its name both in the stream and, as `type`, before its `fields`.
pub fn named_event(name: &str, fields: Value) -> Event {
    #[derive(Serialize)]
    struct Typed<'a> {
        r#type: &'a str,
        #[serde(flatten)]
        fields: Value,
    }
    with_head(format!("event: {name}\ndata: "), &Typed { r#type: name, fields })
}

/// Compact JSON has no line ends, so it is one line of an event.
fn with_head(head: String, data: &impl Serialize) -> Event {
    let mut bytes = head.into_bytes();
    bytes.reserve(256);
    serde_json::to_writer(&mut bytes, data).expect("replies are plain data");
    bytes.extend(b"\n\n");
    Event(bytes.into_boxed_slice().into())
}

pub fn to_json(data: &impl Serialize) -> Bytes {
    serde_json::to_vec(data).expect("replies are plain data").into_boxed_slice().into()
}

pub fn json_reply(json: Bytes, account: &Account) -> Result<Response, RequestError> {
    Ok(([(header::CONTENT_TYPE, "application/json")], charged(json, account)?).into_response())
}

pub fn charged(bytes: Bytes, account: &Account) -> Result<Bytes, RequestError> {
    struct Charged {
        bytes: Bytes,
        _hold: Hold,
    }
    impl AsRef<[u8]> for Charged {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }
    Ok(Bytes::from_owner(Charged { _hold: account.hold(bytes.len() + OVERHEAD_BYTES)?, bytes }))
}
