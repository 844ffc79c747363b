//! OpenAI's `/v1/completions`.

mod request;
mod response;

pub use self::request::read_request;
pub use self::response::CompletionsEndpoint;
