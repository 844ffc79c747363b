//! Anthropic's `/v1/messages`.

mod request;
mod response;

pub use self::request::{MessagesFields, read_request};
pub use self::response::MessagesEndpoint;
