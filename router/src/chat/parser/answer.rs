//! Splits what follows the thinking into text and tool calls.

use std::mem::{replace, take};

use crate::chat::layout::Layout;
use crate::chat::marker_scanner::MarkerScanner;
use crate::chat::output::ParsedOutput;
use crate::chat::tool_parsers::{CallReader, CallSyntax};

pub const WHITESPACE: &str = " \t\r\n";

pub struct AnswerParser {
    layout: Layout,
    state: AnswerState,
    /// Whether a call may be in another syntax that opens as the model's own does.
    pub tries_others: bool,
    pub out: ParsedOutput,
}

enum AnswerState {
    /// The parser is in text, and looks for the opening of a call.
    Text(MarkerScanner),
    Calls(Calls),
    /// The rest of the output is text.
    Plain,
}

struct Calls {
    reader: Box<dyn CallReader>,
    opening: &'static str,
    /// How many calls had begun before the opening.
    earlier: usize,
    is_second_try: bool,
}

impl AnswerParser {
    pub fn new(layout: Layout) -> Self {
        // A grammar holds only the model's own syntax to a strict tool's schema.
        let tries_others = !layout.tools.iter().any(|tool| tool.strict);
        Self { state: text(&layout), layout, tries_others, out: ParsedOutput::default() }
    }

    pub fn push(&mut self, character: char) {
        match &mut self.state {
            AnswerState::Text(scanner) => {
                let mut passed = String::new();
                let opening = scanner.push(character, &mut passed);
                if let (Some(opening), Some(syntax)) = (opening, self.layout.calls) {
                    let held = scanner.take_held();
                    self.out.text(passed);
                    self.open(syntax, opening, &held, false);
                } else if self.layout.formatted && !passed.is_empty() {
                    self.out.text(passed + &scanner.take_held());
                    self.state = AnswerState::Plain;
                } else {
                    self.out.text(passed);
                }
            }
            AnswerState::Calls(calls) => {
                self.out.held.push(character);
                if let Some(unread) = calls.reader.push(character, &mut self.out) {
                    self.close(unread);
                }
            }
            AnswerState::Plain => self.out.text(character),
        }
    }

    /// Ends the output, which stopped by itself or was `cut` short.
    pub fn finish(&mut self, cut: bool) {
        let held = match replace(&mut self.state, AnswerState::Plain) {
            // The character that ended the last call allowed may have begun the marker of another.
            AnswerState::Text(_) if self.has_enough() => return,
            AnswerState::Text(mut scanner) => scanner.take_held(),
            AnswerState::Calls(mut calls) => {
                if !cut {
                    calls.reader.finish(&mut self.out);
                }
                // What follows a marker was not meant as text, but a bare bracket may open anything.
                let is_marked = calls.opening.starts_with('<') || self.layout.is_markup(calls.opening);
                let held = take(&mut self.out.held);
                if cut && is_marked { String::new() } else { held }
            }
            AnswerState::Plain => return,
        };
        self.out.text(if self.out.calls_begun > 0 { held.trim_end() } else { &held });
    }

    /// Returns whether all the calls that are allowed have been made.
    pub fn has_enough(&self) -> bool {
        self.layout.max_calls.is_some_and(|most| self.out.whole_calls >= most)
    }

    /// Returns how many of the last bytes are held back, unless the parser is inside a call.
    pub fn held_in_text(&self) -> Option<usize> {
        match &self.state {
            AnswerState::Text(scanner) => Some(scanner.held_bytes()),
            AnswerState::Calls(_) => None,
            AnswerState::Plain => Some(0),
        }
    }

    fn open(&mut self, syntax: &CallSyntax, opening: &'static str, read: &str, is_second_try: bool) {
        let reader = (syntax.read)(opening, self.layout.tools.clone());
        self.state =
            AnswerState::Calls(Calls { reader, opening, earlier: self.out.calls_begun, is_second_try });
        for character in read.chars() {
            self.push(character);
        }
    }

    /// Goes back to text after the reader has stopped. The last `unread` bytes that the reader was given are not its
    /// own.
    fn close(&mut self, unread: usize) {
        let AnswerState::Calls(calls) = replace(&mut self.state, text(&self.layout)) else { return };
        let mut held = take(&mut self.out.held);
        if calls.earlier == self.out.calls_begun {
            let opens_alike = |other: &&CallSyntax| {
                other.openings.contains(&calls.opening)
                    && self.layout.calls.is_some_and(|own| own.names != other.names)
            };
            if let Some(other) =
                CallSyntax::all().find(opens_alike).filter(|_| self.tries_others && !calls.is_second_try)
            {
                return self.open(other, calls.opening, &held, true);
            }
            if self.layout.formatted {
                self.state = AnswerState::Plain;
            }
        }
        // Blanks are read again too, since they may pad the next call.
        let unread = held.split_off(held[..held.len().saturating_sub(unread)].trim_end().len());
        self.out.text(held);
        for character in unread.chars() {
            self.push(character);
        }
    }
}

fn text(layout: &Layout) -> AnswerState {
    layout.calls.map_or(AnswerState::Plain, |syntax| {
        AnswerState::Text(MarkerScanner::new(syntax.openings, WHITESPACE))
    })
}
