//! The streaming readers that the tool-call syntaxes are built from. They accept the mistakes that models make.

pub mod json;
pub mod lenient_json;
mod lenient_string;
pub mod tags;
pub mod unmarked;

use crate::chat::output::ParsedOutput;

/// A reader of tool calls, from their opening on. Whatever it has not committed in `out` becomes text when it stops.
pub trait CallReader: Send {
    /// Reads a character. When the calls are over, returns how many of the last bytes belong to what follows them.
    fn push(&mut self, character: char, out: &mut ParsedOutput) -> Option<usize>;

    /// Closes whatever the model left open at the end of its output.
    fn finish(&mut self, out: &mut ParsedOutput);

    /// Reads text that was held back. If the calls end inside it, the rest belongs to what follows them.
    fn replay(&mut self, text: &str, out: &mut ParsedOutput) -> Option<usize> {
        let mut rest = text.chars();
        let unread = rest.find_map(|character| self.push(character, out))?;
        Some(unread + rest.as_str().len())
    }
}
