//! Splits what follows the thinking into text and tool calls.

use std::mem::{replace, take};

use super::WHITESPACE;
use super::output::Output;
use super::until::Until;
use crate::chat::calls::{CallSyntax, Reader};
use crate::chat::dialect::Layout;

pub struct Answer {
    layout: Layout,
    state: State,
    /// Whether a call may be in another syntax that opens as the model's own does.
    pub tries_others: bool,
    pub out: Output,
}

enum State {
    /// Text, up to the opening of a call.
    Text(Until),
    Calls(Calls),
    /// Text to the end.
    Plain,
}

struct Calls {
    reader: Box<dyn Reader>,
    opening: &'static str,
    /// How many calls had begun before the opening.
    earlier: usize,
    is_second_try: bool,
}

impl Answer {
    pub fn new(layout: Layout) -> Self {
        // A grammar holds only the model's own syntax to a strict tool's schema.
        let tries_others = !layout.tools.iter().any(|tool| tool.strict);
        Self { state: text(&layout), layout, tries_others, out: Output::default() }
    }

    pub fn push(&mut self, character: char) {
        match &mut self.state {
            State::Text(until) => {
                let mut passed = String::new();
                let opening = until.push(character, &mut passed);
                if let (Some(opening), Some(syntax)) = (opening, self.layout.calls) {
                    let held = until.take_held();
                    self.out.text(passed);
                    self.open(syntax, opening, &held, false);
                } else if self.layout.formatted && !passed.is_empty() {
                    self.out.text(passed + &until.take_held());
                    self.state = State::Plain;
                } else {
                    self.out.text(passed);
                }
            }
            State::Calls(calls) => {
                self.out.held.push(character);
                if let Some(unread) = calls.reader.push(character, &mut self.out) {
                    self.close(unread);
                }
            }
            State::Plain => self.out.text(character),
        }
    }

    /// The output has ended, by itself or because it was `cut` short.
    pub fn finish(&mut self, cut: bool) {
        let held = match replace(&mut self.state, State::Plain) {
            State::Text(mut until) => until.take_held(),
            State::Calls(mut calls) => {
                if !cut {
                    calls.reader.finish(&mut self.out);
                }
                // What follows a tag was not meant as text, but a bracket may open anything.
                Some(take(&mut self.out.held))
                    .filter(|_| !cut || !calls.opening.starts_with('<'))
                    .unwrap_or_default()
            }
            State::Plain => return,
        };
        self.out.text(if self.out.calls_begun > 0 { held.trim_end() } else { &held });
    }

    /// How many of the last bytes are held back, if it is reading text and no call.
    pub fn held_in_text(&self) -> Option<usize> {
        match &self.state {
            State::Text(until) => Some(until.held_bytes()),
            State::Calls(_) => None,
            State::Plain => Some(0),
        }
    }

    fn open(&mut self, syntax: &CallSyntax, opening: &'static str, read: &str, is_second_try: bool) {
        let reader = (syntax.read)(opening, self.layout.tools.clone());
        self.state = State::Calls(Calls { reader, opening, earlier: self.out.calls_begun, is_second_try });
        read.chars().for_each(|character| self.push(character));
    }

    /// The reader has stopped, and its last `unread` bytes are not its own.
    fn close(&mut self, unread: usize) {
        let State::Calls(calls) = replace(&mut self.state, text(&self.layout)) else { return };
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
                self.state = State::Plain;
            }
        }
        // Blanks are read again too, since they may pad the next call.
        let unread = held.split_off(held[..held.len().saturating_sub(unread)].trim_end().len());
        self.out.text(held);
        unread.chars().for_each(|character| self.push(character));
    }
}

fn text(layout: &Layout) -> State {
    layout.calls.map_or(State::Plain, |syntax| State::Text(Until::new(syntax.openings, WHITESPACE)))
}
