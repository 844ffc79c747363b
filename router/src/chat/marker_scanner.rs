//! Passes text on up to a marker, holding back only what could still turn out to be part of one.

use std::mem::take;

pub struct MarkerScanner {
    /// The markers to look for, of which none is the start of another.
    markers: &'static [&'static str],
    /// The characters that belong to a marker when they come right before it.
    pads: &'static str,
    padding: String,
    /// The part of a marker that has come so far.
    start: String,
}

impl MarkerScanner {
    pub fn new(markers: &'static [&'static str], pads: &'static str) -> Self {
        Self { markers, pads, padding: String::new(), start: String::new() }
    }

    /// Returns the marker that `character` completes.
    pub fn push(&mut self, character: char, out: &mut String) -> Option<&'static str> {
        self.start.push(character);
        while !self.start.is_empty() && !self.markers.iter().any(|marker| marker.starts_with(&self.start)) {
            let first = self.start.remove(0);
            self.padding.push(first);
            if !self.pads.contains(first) {
                *out += &take(&mut self.padding);
            }
        }
        self.markers.iter().copied().find(|&marker| marker == self.start)
    }

    pub fn held_bytes(&self) -> usize {
        self.padding.len() + self.start.len()
    }

    /// Takes the padding, and as much of a marker as has come.
    pub fn take_held(&mut self) -> String {
        take(&mut self.padding) + &take(&mut self.start)
    }
}
