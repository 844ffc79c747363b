//! OpenAI's `/v1/responses`, with the store that lets a request continue an earlier response.

mod items;
mod object;
mod request;
mod response;
mod store;
mod tools;

pub use self::object::ResponseObject;
pub use self::response::ResponsesEndpoint;
pub use self::store::ResponseStore;
