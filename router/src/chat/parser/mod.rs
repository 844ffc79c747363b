//! Splits a model's output into thinking, text and tool calls as it is written.
//!
//! Every parser here takes one character at a time, so how the output was cut into tokens cannot matter.

mod answer;
mod output;
#[cfg(test)]
mod tests;
mod until;

use std::mem::{replace, take};

use serde_json::Value;

use self::answer::Answer;
pub use self::output::{Output, Piece, push_piece};
pub use self::until::Until;
use super::calls::CallSyntax;
use super::dialect::{Layout, Thinking};
use super::tools::Tool;

const WHITESPACE: &str = " \t\r\n";

enum State {
    /// Nothing but whitespace and the start of `<think>` has come.
    Opening(Until),
    /// Models sometimes end with a call and forget to close their thinking. So the thinking is read as an
    /// answer too, and what may be a call is `held` until something follows it.
    Thinking {
        until: Until,
        held: String,
    },
    Answer,
}

pub struct Parser {
    layout: Layout,
    state: State,
    answer: Answer,
    reasoning: String,
    /// Newlines here pad the marker that has just ended.
    after_marker: bool,
    /// How many characters have been read, and how many of them were thinking or its markup.
    read: usize,
    thought: usize,
}

impl Parser {
    pub fn new(layout: Layout) -> Self {
        let state = match layout.thinking {
            Thinking::Never => State::Answer,
            Thinking::Off if layout.formatted => State::Answer,
            Thinking::Off | Thinking::Optional | Thinking::Begun => {
                State::Opening(Until::new(&["<think>"], WHITESPACE))
            }
        };
        let answer = Answer::new(layout.clone());
        Self { layout, state, answer, reasoning: String::new(), after_marker: false, read: 0, thought: 0 }
    }

    /// Reads the text of one token. Returns whether that was part of the thinking.
    pub fn push(&mut self, text: &str) -> bool {
        let (was_thinking, before) = (self.is_thinking(), self.read);
        for character in text.chars() {
            if !self.has_enough() {
                self.read += 1;
                self.step(character);
            }
        }
        was_thinking || self.thought > before
    }

    /// The output has ended, by itself or because it was `cut` short.
    pub fn finish(&mut self, cut: bool) {
        if let State::Opening(until) = &mut self.state {
            let held = until.take_held();
            self.begin_unopened(&held);
        }
        let State::Thinking { mut until, held } = replace(&mut self.state, State::Answer) else {
            return self.answer.finish(cut);
        };
        let rest = until.take_held();
        rest.chars().for_each(|character| self.answer.push(character));
        self.answer.finish(cut);
        let ends_with_calls = !cut && self.has_calls();
        self.answer = Answer::new(self.layout.clone());
        if ends_with_calls {
            // The calls are read once more, now that a limit on their number applies.
            self.push(&(held + &rest));
            self.answer.finish(false);
        } else {
            self.reasoning += &(held + &rest);
        }
    }

    pub fn take(&mut self) -> Vec<Piece> {
        let mut pieces = Vec::new();
        push_piece(&mut pieces, Piece::Reasoning(take(&mut self.reasoning)));
        if matches!(self.state, State::Answer) {
            pieces.append(&mut self.answer.out.pieces);
        }
        pieces
    }

    /// Whether there are calls, and all are whole.
    pub fn has_calls(&self) -> bool {
        let Output { calls_begun, whole_calls, .. } = self.answer.out;
        matches!(self.state, State::Answer) && calls_begun > 0 && whole_calls == calls_begun
    }

    /// Whether all the calls that are allowed have been made.
    pub fn has_enough(&self) -> bool {
        matches!(self.state, State::Answer)
            && self.layout.most_calls.is_some_and(|most| self.answer.out.whole_calls >= most)
    }

    pub fn is_thinking(&self) -> bool {
        match self.state {
            State::Opening(_) => self.layout.thinking == Thinking::Begun,
            State::Thinking { .. } => true,
            State::Answer => false,
        }
    }

    fn step(&mut self, character: char) {
        if self.is_thinking() {
            self.thought = self.read;
        }
        self.after_marker &= self.layout.padded && character == '\n';
        if self.after_marker {
            return;
        }
        let mut text = String::new();
        match &mut self.state {
            State::Opening(until) => {
                if until.push(character, &mut text).is_some() {
                    self.begin_thinking();
                    self.thought = self.read;
                } else if !text.is_empty() {
                    text += &until.take_held();
                    self.begin_unopened(&text);
                }
            }
            State::Thinking { until, held } => {
                let is_closed = until.push(character, &mut text).is_some();
                for character in text.chars() {
                    held.push(character);
                    self.answer.push(character);
                    let ends_with_text = matches!(self.answer.out.pieces.last(), Some(Piece::Text(_)));
                    if let Some(kept) = self.answer.held_in_text().filter(|_| ends_with_text) {
                        self.reasoning.extend(held.drain(..held.len() - kept));
                        self.answer.out = Output::default();
                    }
                }
                if is_closed {
                    self.reasoning += held;
                    (self.state, self.answer, self.after_marker) =
                        (State::Answer, Answer::new(self.layout.clone()), true);
                }
            }
            State::Answer => self.answer.push(character),
        }
    }

    fn begin_thinking(&mut self) {
        let until = Until::new(&["</think>"], if self.layout.padded { "\n" } else { "" });
        (self.state, self.after_marker) = (State::Thinking { until, held: String::new() }, true);
        self.answer = Answer::new(Layout { formatted: false, ..self.layout.clone() });
    }

    /// The output starts with `text`, and not with `<think>`.
    fn begin_unopened(&mut self, text: &str) {
        match self.layout.thinking {
            Thinking::Begun => self.begin_thinking(),
            _ => self.state = State::Answer,
        }
        text.chars().for_each(|character| self.step(character));
    }
}

/// The name and the arguments of the call that `text` starts with, if it is in just this syntax.
pub fn only_call(syntax: &'static CallSyntax, tool: Tool, text: &str) -> Option<(String, Value)> {
    let layout = Layout { calls: Some(syntax), tools: [tool].into(), ..Layout::default() };
    let mut parser = Parser::new(layout);
    parser.answer.tries_others = false;
    parser.push(text);
    match &parser.take()[..] {
        [Piece::Call { name, .. }, Piece::Arguments { text, .. }, ..] => {
            Some((name.clone(), text.parse().ok()?))
        }
        _ => None,
    }
}
