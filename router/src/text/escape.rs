//! Keeps what a client wrote from being read as the tokens that open and close turns.
//!
//! Before a template sees a text, [`ESCAPE`] is put inside each marker that the text holds. The tokenizer then
//! finds only the template's own markers, and takes the escapes out before it encodes what lies between them.

use std::mem::take;

use aho_corasick::AhoCorasick;
use serde_json::Value;
use tokenizers::NormalizedString;

/// The escape character, a code point that Unicode keeps for a program's internal use. Where a text has this character
/// itself, it is doubled.
pub const ESCAPE: char = '\u{fdd0}';

pub struct TurnMarkers {
    finder: AhoCorasick,
    /// Whether each marker marks thinking or a call, and not a turn.
    is_markup: Vec<bool>,
}

impl TurnMarkers {
    /// Builds the finder from each marker and whether that marks thinking or a call.
    pub fn new<'a>(markers: impl Iterator<Item = (&'a str, bool)>) -> Self {
        let (texts, is_markup): (Vec<_>, _) = markers.filter(|(text, _)| text.chars().count() > 1).unzip();
        Self { finder: AhoCorasick::new(texts).expect("a vocabulary is far below its limits"), is_markup }
    }

    /// Escapes every string and key of `value`. The model's own earlier words may hold markup.
    pub fn escape(&self, value: &mut Value, may_hold_markup: bool) {
        match value {
            Value::String(text) => self.escape_text(text, may_hold_markup),
            Value::Array(items) => items.iter_mut().for_each(|item| self.escape(item, may_hold_markup)),
            Value::Object(map) => {
                for (mut key, mut item) in take(map) {
                    self.escape_text(&mut key, may_hold_markup);
                    self.escape(&mut item, may_hold_markup);
                    map.insert(key, item);
                }
            }
            _ => {}
        }
    }

    fn escape_text(&self, text: &mut String, may_hold_markup: bool) {
        let found = self.finder.find_overlapping_iter(text.as_str());
        let markers = found.filter(|found| !(may_hold_markup && self.is_markup[found.pattern()]));
        let mut places: Vec<_> = markers.map(|found| text.ceil_char_boundary(found.start() + 1)).collect();
        places.extend(text.match_indices(ESCAPE).map(|(place, _)| place));
        if places.is_empty() {
            return;
        }
        places.sort_unstable();
        places.dedup();
        let mut escaped = String::with_capacity(text.len() + places.len() * ESCAPE.len_utf8());
        let mut copied = 0;
        for place in places {
            escaped += &text[copied..place];
            escaped.push(ESCAPE);
            copied = place;
        }
        *text = escaped + &text[copied..];
    }
}

pub(super) fn unescape(text: &mut NormalizedString) {
    if text.get().contains(ESCAPE) {
        let follows_escape = std::cell::Cell::new(false);
        text.filter(|character| {
            follows_escape.set(character == ESCAPE && !follows_escape.get());
            !follows_escape.get()
        });
    }
}
