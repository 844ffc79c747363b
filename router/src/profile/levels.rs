//! How much a trace holds.

use std::str::FromStr;

#[derive(Clone, Copy, Debug)]
pub enum Level {
    EndToEnd,
    Kernel,
    Verbose,
}

/// The levels that a trace records, which are written as a list with commas. `verbose` includes the others.
#[derive(Clone, Copy, Debug)]
pub struct Levels {
    end_to_end: bool,
    kernel: bool,
    verbose: bool,
}

impl Levels {
    pub const ALL: Self = Self { end_to_end: true, kernel: true, verbose: true };

    pub(super) fn has(self, level: Level) -> bool {
        match level {
            Level::EndToEnd => self.verbose || self.end_to_end,
            Level::Kernel => self.verbose || self.kernel,
            Level::Verbose => self.verbose,
        }
    }
}

impl Default for Levels {
    fn default() -> Self {
        Self { end_to_end: true, kernel: true, verbose: false }
    }
}

impl FromStr for Levels {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut levels = Self { end_to_end: false, kernel: false, verbose: false };
        for name in text.trim().trim_end_matches(',').split(',') {
            match name.trim().to_ascii_lowercase().as_str() {
                "e2e" => levels.end_to_end = true,
                "kernel" => levels.kernel = true,
                "verbose" => levels.verbose = true,
                _ => return Err("expected e2e, kernel or verbose, or several with commas"),
            }
        }
        Ok(levels)
    }
}
