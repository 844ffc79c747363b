//! The bytes of a response, which stay charged to their call until the connection has written them.

use axum::body::Bytes;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use crate::budget::{Account, Reservation};
use crate::error::RequestError;

/// An estimate of the allocations that keep a run of bytes in a queue.
const OVERHEAD_BYTES: usize = 256;

pub fn to_json(data: &impl Serialize) -> Bytes {
    serde_json::to_vec(data).expect("replies are plain data").into_boxed_slice().into()
}

pub fn json_reply(json: Bytes, account: &Account) -> Result<Response, RequestError> {
    Ok(([(header::CONTENT_TYPE, "application/json")], charged(json, account)?).into_response())
}

/// Returns the same bytes, charged to `account` until their last clone is dropped.
pub fn charged(bytes: Bytes, account: &Account) -> Result<Bytes, RequestError> {
    struct Charged {
        bytes: Bytes,
        _reservation: Reservation,
    }
    impl AsRef<[u8]> for Charged {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }
    Ok(Bytes::from_owner(Charged { _reservation: account.reserve(bytes.len() + OVERHEAD_BYTES)?, bytes }))
}
