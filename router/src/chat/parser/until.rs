//! Passes text on up to a marker, holding back only what could still turn out to be part of it.

pub struct Until {
    /// Its first character does not occur in it again.
    marker: &'static str,
    /// The characters that belong to the marker when they come right before it.
    pads: &'static str,
    padding: String,
    matched: usize,
}

impl Until {
    pub fn new(marker: &'static str, pads: &'static str) -> Self {
        Self { marker, pads, padding: String::new(), matched: 0 }
    }

    /// Returns whether `character` completes the marker.
    pub fn push(&mut self, character: char, out: &mut String) -> bool {
        if self.matched > 0 && !self.marker[self.matched..].starts_with(character) {
            *out += &self.take_held();
        }
        if self.marker[self.matched..].starts_with(character) {
            self.matched += character.len_utf8();
        } else if self.pads.contains(character) {
            self.padding.push(character);
        } else {
            *out += &self.take_held();
            out.push(character);
        }
        self.matched == self.marker.len()
    }

    /// The padding, and as much of the marker as has come.
    pub fn take_held(&mut self) -> String {
        std::mem::take(&mut self.padding) + &self.marker[..std::mem::take(&mut self.matched)]
    }

    /// At the end of the output, what was held is text after all, unless it can only be markup.
    pub fn finish(&mut self) -> String {
        Some(self.take_held()).filter(|held| !held.contains("｜DSML｜")).unwrap_or_default()
    }
}
