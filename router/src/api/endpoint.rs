//! The trait that each generation API implements.

use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::openapi::Fields;
use super::output::envelope::CallInfo;
use super::output::error::ApiError;
use super::output::sse::Event;
use crate::budget::Account;
use crate::engine::{Delta, Usage};
use crate::error::RequestError;
use crate::request::ApiRequest;

/// A generation API. A value of the type writes the response to one call, either whole or as a stream of events.
pub trait Endpoint: Sized + Send + 'static {
    const ID_PREFIX: &str;
    /// The name of the call's span in a trace.
    const SPAN: &str;
    /// The name of the span of a call that streams.
    const STREAM_SPAN: &str;
    /// The name of the request's field that holds the conversation, for error messages.
    const MESSAGES_FIELD: &str = "messages";
    /// The schemas of the fields that only this API has.
    const FIELDS: &[Fields];
    /// The body of a response that is not streamed.
    type Response: Serialize + ToSchema;
    /// What the API remembers between calls. A stateless API uses `()`.
    type State: Clone + Send + Sync + 'static;

    /// Reads a request body, and returns the request with the writer of its response.
    ///
    /// `account` pays for the work of reading, and the writer must not keep it.
    fn read(
        body: &Value,
        call: CallInfo,
        state: Self::State,
        account: &Account,
    ) -> Result<(ApiRequest, Self), RequestError>;

    /// Returns the whole response. Each of `answers` is all the deltas of one choice, appended.
    fn response(self, answers: Vec<Delta>, usage: Usage) -> Self::Response;

    /// Returns the events that send one delta.
    fn events(&mut self, delta: Delta) -> Vec<Event>;

    /// Returns the events that end the stream.
    fn last_events(&mut self, outcome: Result<Usage, ApiError>) -> Vec<Event>;

    /// Returns how much of the request's memory the writer keeps while the model generates.
    fn kept_bytes(&self) -> usize {
        0
    }

    /// Returns the keep-alive events for clients whose idle timers ignore the comments that satisfy proxies.
    fn idle_events(&mut self) -> Vec<Event> {
        Vec::new()
    }
}
