//! A model's chat dialect: from messages to the prompt that it was trained on, and from its output back
//! to thinking, text and tool calls.

mod conversation;
mod deepseek;
mod dialect;
mod parser;
mod python;
mod template;
mod tools;

pub use self::conversation::{Content, Conversation, Ending, Message, Role};
pub use self::dialect::{CallSyntax, ChatSettings, Dialect, Layout, Prompter, Thinking};
pub use self::parser::{Parser, Piece, push_piece};
pub use self::template::ChatTemplate;
pub use self::tools::{Tool, ToolChoice, Tools};
