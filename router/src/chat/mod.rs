//! From a list of messages to the prompt that the model was trained on.

mod conversation;
mod python_json;
mod template;

pub use self::conversation::Conversation;
pub use self::template::ChatTemplate;
