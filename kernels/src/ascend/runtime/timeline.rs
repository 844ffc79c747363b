//! The card's own times, from events in the stream. Nothing waits for them, so timing adds no pause to a step.

use std::rc::Rc;
use std::time::Duration;

use crate::Result;
use crate::ascend::cann::{Card, Event, Stream};

#[derive(Default)]
pub struct Timeline {
    /// Events are made when they are first needed, and then used again.
    events: Vec<Event>,
    marked: usize,
}

impl Timeline {
    pub fn mark(&mut self, card: &Rc<Card>, stream: &Stream) -> Result<()> {
        if self.marked == self.events.len() {
            self.events.push(Event::timed(card)?);
        }
        self.marked += 1;
        stream.record(&self.events[self.marked - 1])
    }

    /// The stream must have passed every mark.
    pub fn take_intervals(&mut self) -> Result<Vec<Duration>> {
        self.events[..std::mem::take(&mut self.marked)]
            .windows(2)
            .map(|pair| pair[1].since(&pair[0]))
            .collect()
    }
}
