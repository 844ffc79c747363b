//! OpenAI's `/v1/chat/completions`.

mod request;
mod response;

pub use self::request::{ConversationFields, read_request};
pub use self::response::ChatEndpoint;
