//! The ways in which a bundle does not fit, gathered so that the user learns of them all at once.

use std::fmt;

use anyhow::Result;

#[derive(Default)]
pub struct Mismatches(Vec<String>);

impl Mismatches {
    pub fn add(&mut self, mismatch: String) {
        self.0.push(mismatch);
    }

    /// Adds the error of `outcome`, if it has one.
    pub fn note<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.add(format!("{error:#}"))).ok()
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}

impl fmt::Display for Mismatches {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0.join("; "))
    }
}
