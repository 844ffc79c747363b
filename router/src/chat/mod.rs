//! A model's chat dialect: from messages to the prompt that it was trained on, and from its output back
//! to thinking, text and tool calls.

mod calls;
mod conversation;
mod deepseek;
mod dialect;
mod grammar;
mod parser;
mod python;
mod template;
mod tools;

pub use self::calls::CallSyntax;
pub use self::conversation::{Conversation, Ending};
pub use self::dialect::{ChatSettings, Dialect, Layout, Prompter, Thinking};
pub use self::grammar::compile_grammar;
pub use self::parser::{Parser, Piece, push_piece};
pub use self::python::dumps;
pub use self::template::ChatTemplate;
pub use self::tools::{InputFormat, Tool, ToolChoice, Tools, full_name};
