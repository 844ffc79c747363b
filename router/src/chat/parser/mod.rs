//! Splits a model's output into thinking, text and tool calls as it is written.
//!
//! Every parser here takes one character at a time, so how the output was cut into tokens cannot matter.

mod dsml;
mod hermes;
#[cfg(test)]
mod tests;
mod until;

use self::dsml::Dsml;
use self::hermes::Hermes;
use self::until::Until;
use super::dialect::{CallSyntax, Layout, Thinking};

const WHITESPACE: &str = " \t\r\n";

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Reasoning(String),
    Text(String),
    /// A call of the function with this name begins. Its `index` counts from 0.
    Call {
        index: usize,
        name: String,
    },
    /// More of the JSON arguments of that call.
    Arguments {
        index: usize,
        text: String,
    },
}

/// Appends `piece`, to the last one if that is of its kind.
pub fn push_piece(pieces: &mut Vec<Piece>, piece: Piece) {
    match (pieces.last_mut(), piece) {
        (_, Piece::Reasoning(text) | Piece::Text(text) | Piece::Arguments { text, .. })
            if text.is_empty() => {}
        (Some(Piece::Reasoning(text)), Piece::Reasoning(more))
        | (Some(Piece::Text(text)), Piece::Text(more))
        | (Some(Piece::Arguments { text, .. }), Piece::Arguments { text: more, .. }) => *text += &more,
        (_, piece) => pieces.push(piece),
    }
}

/// What has been parsed and not yet taken.
#[derive(Default)]
struct Output {
    pieces: Vec<Piece>,
    calls_begun: usize,
    calls_ended: usize,
}

impl Output {
    fn text(&mut self, text: impl Into<String>) {
        push_piece(&mut self.pieces, Piece::Text(text.into()));
    }

    fn begin_call(&mut self, name: String) {
        self.pieces.push(Piece::Call { index: self.calls_begun, name });
        self.calls_begun += 1;
    }

    fn arguments(&mut self, text: impl Into<String>) {
        push_piece(&mut self.pieces, Piece::Arguments { index: self.calls_begun - 1, text: text.into() });
    }

    /// The arguments are whole.
    fn end_call(&mut self) {
        self.calls_ended += 1;
    }
}

enum State {
    /// Nothing but whitespace and the start of `<think>` has come.
    Opening(Until),
    Thinking(Until),
    /// Text, up to the opening of a call.
    Text(Until),
    Hermes(Hermes),
    Dsml(Dsml),
    /// Text to the end.
    Plain,
}

pub struct Parser {
    layout: Layout,
    state: State,
    /// Newlines here pad the marker that has just ended.
    after_marker: bool,
    /// How many characters have been read, and how many of them were thinking or its markup.
    read: usize,
    thought: usize,
    out: Output,
}

impl Parser {
    pub fn new(layout: Layout) -> Self {
        let state = match layout.thinking {
            Thinking::Never => answer(layout),
            Thinking::Off if layout.formatted => answer(layout),
            Thinking::Off | Thinking::Optional | Thinking::Begun => {
                State::Opening(Until::new("<think>", WHITESPACE))
            }
        };
        Self { layout, state, after_marker: false, read: 0, thought: 0, out: Output::default() }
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
        match std::mem::replace(&mut self.state, State::Plain) {
            State::Thinking(mut until) => {
                push_piece(&mut self.out.pieces, Piece::Reasoning(until.finish()));
            }
            State::Text(mut until) => {
                let held = until.finish();
                self.out.text(if self.out.calls_begun > 0 { held.trim_end() } else { &held });
            }
            State::Hermes(call) => call.finish(cut, &mut self.out),
            State::Opening(_) | State::Dsml(_) | State::Plain => {}
        }
    }

    pub fn take(&mut self) -> Vec<Piece> {
        std::mem::take(&mut self.out.pieces)
    }

    /// Whether there are calls, and all are whole.
    pub fn has_calls(&self) -> bool {
        self.out.calls_begun > 0 && self.out.calls_ended == self.out.calls_begun
    }

    /// Whether the one call that is allowed has been made.
    pub fn has_enough(&self) -> bool {
        self.layout.one_call && self.out.calls_ended > 0
    }

    fn is_thinking(&self) -> bool {
        match self.state {
            State::Opening(_) => self.layout.thinking == Thinking::Begun,
            _ => matches!(self.state, State::Thinking(_)),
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
                if until.push(character, &mut text) {
                    self.begin_thinking();
                    self.thought = self.read;
                } else if !text.is_empty() {
                    text += &until.take_held();
                    self.begin_unopened(&text);
                }
            }
            State::Thinking(until) => {
                if until.push(character, &mut text) {
                    (self.state, self.after_marker) = (answer(self.layout), true);
                }
                push_piece(&mut self.out.pieces, Piece::Reasoning(text));
            }
            State::Text(until) => {
                if until.push(character, &mut text) {
                    self.state = match self.layout.calls {
                        Some(CallSyntax::Dsml) => State::Dsml(Dsml::default()),
                        _ => State::Hermes(Hermes::new(until.take_held())),
                    };
                } else if self.layout.formatted && !text.is_empty() {
                    text += &until.take_held();
                    self.state = State::Plain;
                }
                self.out.text(text);
            }
            State::Hermes(call) => {
                if let Some(unread) = call.push(character, &mut self.out) {
                    self.state = answer(self.layout);
                    unread.chars().for_each(|character| self.step(character));
                }
            }
            State::Dsml(block) => {
                if block.push(character, &mut self.out) {
                    self.state = answer(self.layout);
                }
            }
            State::Plain => self.out.text(character),
        }
    }

    fn begin_thinking(&mut self) {
        self.state = State::Thinking(Until::new("</think>", if self.layout.padded { "\n" } else { "" }));
        self.after_marker = true;
    }

    /// The output starts with `text`, and not with `<think>`.
    fn begin_unopened(&mut self, text: &str) {
        match self.layout.thinking {
            Thinking::Begun => self.begin_thinking(),
            _ => self.state = answer(self.layout),
        }
        text.chars().for_each(|character| self.step(character));
    }
}

fn answer(layout: Layout) -> State {
    layout.calls.map_or(State::Plain, |syntax| State::Text(Until::new(syntax.opening(), WHITESPACE)))
}
