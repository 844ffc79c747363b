//! The parts of a request body that several APIs read in the same way.

pub mod content;
pub mod fields;
pub mod format;
pub mod template;
pub mod tool_choice;
pub mod unsupported;
