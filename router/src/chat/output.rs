//! The pieces of an answer, and what the readers of calls write them with.

use serde_json::{Map, Value};

use crate::chat::python::dumps;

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

/// The output that has been parsed and not yet taken.
#[derive(Default)]
pub struct ParsedOutput {
    pub pieces: Vec<Piece>,
    pub calls_begun: usize,
    pub whole_calls: usize,
    /// The text that a reader has been given and has not committed. If the reader stops, it is plain text after all.
    pub held: String,
    /// How many keys the arguments of the open call have had.
    keys: usize,
}

impl ParsedOutput {
    pub fn text(&mut self, text: impl Into<String>) {
        push_piece(&mut self.pieces, Piece::Text(text.into()));
    }

    /// Records that all text so far, except for the last `kept_bytes`, was markup or has been written.
    pub fn commit(&mut self, kept_bytes: usize) {
        self.held.drain(..self.held.len().saturating_sub(kept_bytes));
    }

    pub fn begin_call(&mut self, name: String) {
        self.pieces.push(Piece::Call { index: self.calls_begun, name });
        self.calls_begun += 1;
        self.keys = 0;
        self.arguments('{');
    }

    /// Writes more of the open call's arguments, which is JSON.
    pub fn arguments(&mut self, text: impl Into<String>) {
        push_piece(&mut self.pieces, Piece::Arguments { index: self.calls_begun - 1, text: text.into() });
    }

    /// Begins the next argument, for a syntax that is not JSON itself.
    pub fn key(&mut self, name: &str) {
        self.arguments(format!("{}{}: ", if self.keys > 0 { ", " } else { "" }, Value::from(name)));
        self.keys += 1;
    }

    /// Writes several arguments, for a syntax that is not JSON itself.
    pub fn members(&mut self, arguments: &Map<String, Value>) {
        for (key, value) in arguments {
            self.key(key);
            self.arguments(dumps(value));
        }
    }

    /// Ends the open call, whose arguments have been closed. A call is not `whole` if some arguments may be lost or
    /// misread.
    pub fn end_call(&mut self, whole: bool) {
        self.whole_calls += usize::from(whole);
    }
}
