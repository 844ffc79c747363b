//! Takes in a JSON body within the limits, and works on it off the async threads.

use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};
use utoipa::ToSchema;

use super::Api;
use super::connection::WHOLE_TIMEOUTS;
use super::error::ApiError;
use crate::error::RequestError;
use crate::launch::Service;
use crate::request::fields;
use crate::text::parse_json;

pub const MAX_BODY_BYTES: usize = 16 << 20;
const LARGE_BODY_BYTES: usize = 256 << 10;

/// What bodies over `LARGE_BODY_BYTES` share, so that memory and blocking threads are left for the others.
pub struct LargeBodies {
    /// A permit for each byte that has come and has not been worked through.
    room: Arc<Semaphore>,
    turns: Arc<Semaphore>,
}

impl Default for LargeBodies {
    fn default() -> Self {
        Self { room: Arc::new(Semaphore::new(32 * MAX_BODY_BYTES)), turns: Arc::new(Semaphore::new(2)) }
    }
}

impl LargeBodies {
    fn room_for(&self, bytes: usize) -> Result<OwnedSemaphorePermit, RequestError> {
        Arc::clone(&self.room).try_acquire_many_owned(bytes as u32).map_err(|_| RequestError::Overloaded)
    }
}

#[derive(Deserialize, ToSchema)]
pub struct ModelField {
    /// The served model's name, an adapter's, or nothing.
    model: Option<String>,
}

impl Api {
    /// Calls `work` on a blocking thread, with a body that is an object and names no other model.
    pub(super) async fn with_json<T: Send + 'static>(
        self: Arc<Self>,
        body: Body,
        work: impl FnOnce(&Self, &Arc<Service>, &Value) -> Result<T, RequestError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let ((bytes, room), service) = (self.receive(body).await?, self.service()?);
        let turn = match bytes.len() > LARGE_BODY_BYTES {
            true => Arc::clone(&self.large_bodies.turns).acquire_owned().await.ok(),
            false => None,
        };
        let read = move || {
            let _held = (room, turn);
            let body = parse_json(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
                .map_err(|error| RequestError::Malformed(format!("the body is not JSON: {error}")))?;
            self.check_model(&fields::<ModelField>(&body)?.model.unwrap_or_default())?;
            work(&self, &service, &body)
        };
        Ok(off_thread(read).await??)
    }

    async fn receive(&self, body: Body) -> Result<(Vec<u8>, OwnedSemaphorePermit), ApiError> {
        let too_large = || {
            ApiError::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the body is over the limit of {} MiB", MAX_BODY_BYTES >> 20),
            )
        };
        if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Err(too_large());
        }
        let pause = self.settings.client_timeout;
        let (mut chunks, mut bytes, due) =
            (body.into_data_stream(), Vec::new(), Instant::now() + pause * WHOLE_TIMEOUTS);
        let mut room = self.large_bodies.room_for(0)?;
        let too_slow = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body came too slowly".into());
        while let Some(chunk) =
            timeout_at(due.min(Instant::now() + pause), chunks.next()).await.map_err(too_slow)?
        {
            bytes.extend_from_slice(
                &chunk.map_err(|error| RequestError::Malformed(format!("the body broke off: {error}")))?,
            );
            if bytes.len() > MAX_BODY_BYTES {
                return Err(too_large());
            }
            if bytes.len() > LARGE_BODY_BYTES {
                room.merge(self.large_bodies.room_for(bytes.len() - room.num_permits())?);
            }
        }
        Ok((bytes, room))
    }
}

pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, RequestError> {
    tokio::task::spawn_blocking(work).await.map_err(|error| RequestError::Failed(error.to_string()))
}
