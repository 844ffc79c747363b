//! Takes in a JSON body within the limits, and works on it off the async threads.

use std::sync::Arc;
use std::time::Duration;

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
use crate::budget::{Account, Hold, parsing_bytes, tree_bytes};
use crate::error::RequestError;
use crate::launch::Service;
use crate::request::fields;
use crate::text::parse_json;

pub const MAX_BODY_BYTES: usize = 16 << 20;
/// A conversation is copied when it is read, when it is normalised, when it is escaped and for its template.
pub const TREE_COPIES: usize = 4;
/// Bodies of up to this many bytes are worked on this many at a time, so that larger ones never hold up smaller.
const TURNS: [(usize, usize); 3] = [(16 << 10, 8), (256 << 10, 4), (MAX_BODY_BYTES, 2)];
const LARGE_BODY_BYTES: usize = 128 << 10;
/// While memory is tight, a body that has been coming for this long gives way.
const PATIENCE_WHEN_TIGHT: Duration = Duration::from_secs(2);

pub struct Turns([Arc<Semaphore>; 3]);

impl Default for Turns {
    fn default() -> Self {
        Self(TURNS.map(|(_, count)| Arc::new(Semaphore::new(count))))
    }
}

impl Turns {
    async fn wait(&self, body_bytes: usize) -> OwnedSemaphorePermit {
        let size = TURNS.partition_point(|&(most, _)| most < body_bytes);
        Arc::clone(&self.0[size]).acquire_owned().await.expect("nothing closes the semaphore")
    }
}

/// A handler is dropped when its client hangs up. This tells the blocking thread, which cannot be.
struct WhileConnected(Account);

impl Drop for WhileConnected {
    fn drop(&mut self) {
        self.0.lose_client();
    }
}

#[derive(Deserialize, ToSchema)]
pub struct ModelField {
    /// The served model's name, an adapter's, or nothing.
    pub model: Option<String>,
}

impl Api {
    /// Calls `work` on a blocking thread, with a body that is an object and names no other model. What it charges to
    /// its account is released when it returns.
    pub(super) async fn with_json<T: Send + 'static>(
        self: Arc<Self>,
        body: Body,
        work: impl FnOnce(&Self, &Arc<Service>, &Value, &Account) -> Result<T, RequestError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let account = self.budget.account();
        let ((bytes, received), service) = (self.receive(body, &account).await?, self.service()?);
        account.begin_turn(self.turns.wait(bytes.len()).await);
        let _connected = WhileConnected(account.clone());
        let read = move || {
            let parsing = account.hold(parsing_bytes(&bytes))?;
            let body = parse_json(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
                .map_err(|error| RequestError::Malformed(format!("the body is not JSON: {error}")))?;
            drop((bytes, received));
            // A completion's prompt is read straight into its text or its tokens.
            let prompt = tree_bytes(&body["prompt"]);
            account.keep(prompt / 2 + TREE_COPIES * (tree_bytes(&body) - prompt))?;
            self.check_model(&fields::<ModelField>(&body)?.model.unwrap_or_default())?;
            let outcome = work(&self, &service, &body, &account);
            drop((body, parsing));
            account.end_turn();
            outcome
        };
        Ok(off_thread(read).await??)
    }

    async fn receive(&self, body: Body, account: &Account) -> Result<(Vec<u8>, Hold), ApiError> {
        let too_large = || {
            ApiError::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the body is over the limit of {} MiB", MAX_BODY_BYTES >> 20),
            )
        };
        if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Err(too_large());
        }
        let (pause, began) = (self.settings.client_timeout, Instant::now());
        // A body that says that it is large is charged as one at once, or a flood of them could take the room of small ones.
        let mut hold = account.hold(2 * LARGE_BODY_BYTES.min(body.size_hint().lower() as usize))?;
        let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
        let mut last_chunk = began;
        loop {
            let due = (last_chunk + pause).min(began + pause * WHOLE_TIMEOUTS);
            match timeout_at(due.min(Instant::now() + PATIENCE_WHEN_TIGHT / 2), chunks.next()).await {
                Ok(None) => return Ok((bytes, hold)),
                Ok(Some(chunk)) => {
                    let chunk = chunk
                        .map_err(|error| RequestError::Malformed(format!("the body broke off: {error}")))?;
                    if bytes.len() + chunk.len() > MAX_BODY_BYTES {
                        return Err(too_large());
                    }
                    bytes.reserve(chunk.len());
                    // The smaller buffers that it has outgrown may stay in the heap as holes.
                    hold.grow_to(2 * bytes.capacity())?;
                    bytes.extend_from_slice(&chunk);
                    last_chunk = Instant::now();
                }
                Err(_) if Instant::now() >= due => {
                    return Err(ApiError::new(
                        StatusCode::REQUEST_TIMEOUT,
                        "the body came too slowly".into(),
                    ));
                }
                Err(_) => {}
            }
            if began.elapsed() > PATIENCE_WHEN_TIGHT && self.budget.is_tight() {
                return Err(RequestError::OutOfMemory.into());
            }
        }
    }
}

pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, RequestError> {
    tokio::task::spawn_blocking(work).await.map_err(|error| RequestError::Failed(error.to_string()))
}
