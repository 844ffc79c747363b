//! Splits a model's output into thinking, text and tool calls as it is written.
//!
//! Every parser here takes one character at a time, so how the output was cut into tokens cannot matter.

mod answer;

#[cfg(test)]
mod tests;

use std::mem::{replace, take};

use serde_json::Value;

use self::answer::{AnswerParser, WHITESPACE};
use super::layout::{Layout, Thinking};
use super::marker_scanner::MarkerScanner;
use super::output::{ParsedOutput, Piece, push_piece};
use super::tool_parsers::CallSyntax;
use super::tools::Tool;

enum ParserState {
    /// Nothing but whitespace and the start of `<think>` has come.
    Opening(MarkerScanner),
    /// Models sometimes end with a call and forget to close their thinking. So the thinking is parsed as an answer too,
    /// and what may be a call is `held` until something follows it.
    Thinking {
        scanner: MarkerScanner,
        held: String,
    },
    Answer,
}

pub struct Parser {
    layout: Layout,
    state: ParserState,
    answer: AnswerParser,
    reasoning: String,
    /// Whether a marker has just ended, so that newlines are its padding.
    after_marker: bool,
    /// How many characters have been read.
    read_chars: usize,
    /// How many of the characters read were thinking or its markup.
    thinking_chars: usize,
}

impl Parser {
    pub fn new(layout: Layout) -> Self {
        let state = match layout.thinking {
            Thinking::Never => ParserState::Answer,
            Thinking::Off if layout.formatted => ParserState::Answer,
            Thinking::Off | Thinking::Optional | Thinking::Begun => {
                ParserState::Opening(MarkerScanner::new(&["<think>"], WHITESPACE))
            }
        };
        let answer = AnswerParser::new(layout.clone());
        Self {
            layout,
            state,
            answer,
            reasoning: String::new(),
            after_marker: false,
            read_chars: 0,
            thinking_chars: 0,
        }
    }

    /// Reads the text of one token. Returns whether that was part of the thinking.
    pub fn push(&mut self, text: &str) -> bool {
        let was_thinking = self.is_thinking();
        let before = self.read_chars;
        for character in text.chars() {
            if !self.has_enough() {
                self.read_chars += 1;
                self.step(character);
            }
        }
        was_thinking || self.thinking_chars > before
    }

    /// Ends the output, which stopped by itself or was `cut` short.
    pub fn finish(&mut self, cut: bool) {
        if let ParserState::Opening(scanner) = &mut self.state {
            let held = scanner.take_held();
            self.begin_unopened(&held);
        }
        let ParserState::Thinking { mut scanner, held } = replace(&mut self.state, ParserState::Answer)
        else {
            return self.answer.finish(cut);
        };
        let rest = scanner.take_held();
        for character in rest.chars() {
            self.answer.push(character);
        }
        self.answer.finish(cut);
        let ends_with_calls = !cut && self.has_calls();
        self.answer = AnswerParser::new(self.layout.clone());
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
        if matches!(self.state, ParserState::Answer) {
            pieces.append(&mut self.answer.out.pieces);
        }
        pieces
    }

    /// Returns whether there are calls, and all are whole.
    pub fn has_calls(&self) -> bool {
        let ParsedOutput { calls_begun, whole_calls, .. } = self.answer.out;
        matches!(self.state, ParserState::Answer) && calls_begun > 0 && whole_calls == calls_begun
    }

    /// Returns whether all the calls that are allowed have been made.
    pub fn has_enough(&self) -> bool {
        matches!(self.state, ParserState::Answer) && self.answer.has_enough()
    }

    pub fn is_thinking(&self) -> bool {
        match self.state {
            ParserState::Opening(_) => self.layout.thinking == Thinking::Begun,
            ParserState::Thinking { .. } => true,
            ParserState::Answer => false,
        }
    }

    fn step(&mut self, character: char) {
        if self.is_thinking() {
            self.thinking_chars = self.read_chars;
        }
        self.after_marker &= self.layout.padded && character == '\n';
        if self.after_marker {
            return;
        }
        let mut text = String::new();
        match &mut self.state {
            ParserState::Opening(scanner) => {
                if scanner.push(character, &mut text).is_some() {
                    self.begin_thinking();
                    self.thinking_chars = self.read_chars;
                } else if !text.is_empty() {
                    text += &scanner.take_held();
                    self.begin_unopened(&text);
                }
            }
            ParserState::Thinking { scanner, held } => {
                let is_closed = scanner.push(character, &mut text).is_some();
                for character in text.chars() {
                    held.push(character);
                    self.answer.push(character);
                    let ends_with_text = matches!(self.answer.out.pieces.last(), Some(Piece::Text(_)));
                    if let Some(kept) = self.answer.held_in_text().filter(|_| ends_with_text) {
                        self.reasoning.extend(held.drain(..held.len() - kept));
                        self.answer.out = ParsedOutput::default();
                    }
                }
                if is_closed {
                    self.reasoning += held;
                    self.state = ParserState::Answer;
                    self.answer = AnswerParser::new(self.layout.clone());
                    self.after_marker = true;
                }
            }
            ParserState::Answer => self.answer.push(character),
        }
    }

    fn begin_thinking(&mut self) {
        let scanner = MarkerScanner::new(&["</think>"], if self.layout.padded { "\n" } else { "" });
        self.state = ParserState::Thinking { scanner, held: String::new() };
        self.after_marker = true;
        self.answer = AnswerParser::new(Layout { formatted: false, ..self.layout.clone() });
    }

    /// Begins an output that starts with `text`, and not with `<think>`.
    fn begin_unopened(&mut self, text: &str) {
        match self.layout.thinking {
            Thinking::Begun => self.begin_thinking(),
            _ => self.state = ParserState::Answer,
        }
        for character in text.chars() {
            self.step(character);
        }
    }
}

/// Returns the name and the arguments of the call that `text` starts with, if it is in just this syntax.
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
