//! Ends a text at a stop string, and never lets out any part of one.

use std::sync::Arc;

pub struct StopFilter {
    /// The stop strings, of which none is empty.
    stops: Arc<[String]>,
    keep_stop: bool,
    /// The end of the text so far, where it could be the start of a stop string.
    held: String,
}

impl StopFilter {
    pub fn new(stops: Arc<[String]>, keep_stop: bool) -> Self {
        Self { stops, keep_stop, held: String::new() }
    }

    /// Appends to `out` what is safe to send. Returns the stop string that `text` completed, which
    /// counts only when `armed`.
    pub fn push(&mut self, text: &str, armed: bool, out: &mut String) -> Option<String> {
        let seen = self.held.len();
        self.held += text;
        let matches = self.stops.iter().filter_map(|stop| {
            let from = self.held.ceil_char_boundary((seen + 1).saturating_sub(stop.len()));
            let start = from + self.held[from..].find(stop)?;
            Some((start + stop.len(), start))
        });
        // The match that ends first wins, so the result does not depend on how the text was cut into tokens.
        if armed && let Some((end, start)) = matches.min() {
            *out += &self.held[..if self.keep_stop { end } else { start }];
            return Some(self.held[start..end].into());
        }

        let could_begin =
            |rest: &str| self.stops.iter().any(|stop| stop.len() > rest.len() && stop.starts_with(rest));
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        let safe = starts.find(|&start| could_begin(&self.held[start..])).unwrap_or(self.held.len());
        out.extend(self.held.drain(..safe));
        None
    }

    /// Appends to `out` what was held back, which at the end of the text is no stop string after all.
    pub fn flush(&mut self, out: &mut String) {
        out.extend(self.held.drain(..));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filter(stops: &[&str], keep_stop: bool) -> StopFilter {
        StopFilter::new(stops.iter().map(|&stop| stop.into()).collect(), keep_stop)
    }

    fn run(mut filter: StopFilter, pieces: &[&str]) -> (String, bool) {
        let mut out = String::new();
        let stopped = pieces.iter().any(|piece| filter.push(piece, true, &mut out).is_some());
        if !stopped {
            filter.flush(&mut out);
        }
        (out, stopped)
    }

    #[test]
    fn a_stop_string_across_tokens_is_never_sent() {
        assert_eq!(run(filter(&["DEFGHIJ"], false), &["ABC", "DEF", "G", "HI", "J"]), ("ABC".into(), true));
        assert_eq!(
            run(filter(&["DEFGHIJ"], true), &["ABC", "DEF", "G", "HI", "JK"]),
            ("ABCDEFGHIJ".into(), true)
        );
    }

    #[test]
    fn every_split_gives_the_same_text() {
        let cases = [
            ("aaab!", &["aab"][..], "a", true),
            ("x中文中国y", &["中国"], "x中文", true),
            ("abcd", &["abcd", "bc"], "a", true),
            ("abc", &["bc", "abc"], "", true),
            ("one tw", &["two"], "one tw", false),
        ];
        for (text, stops, expected, stopped) in cases {
            let cuts = || (0..=text.len()).filter(|&cut| text.is_char_boundary(cut));
            for (a, b) in cuts().flat_map(|a| cuts().filter(move |&b| a <= b).map(move |b| (a, b))) {
                let pieces = [&text[..a], &text[a..b], &text[b..]];
                assert_eq!(run(filter(stops, false), &pieces), (expected.into(), stopped), "{pieces:?}");
            }
        }
    }

    #[test]
    fn text_is_held_no_longer_than_it_must_be() {
        let mut filter = filter(&["stop"], false);
        let mut out = String::new();
        filter.push("a st", true, &mut out);
        assert_eq!(out, "a ");
        filter.push("ar", true, &mut out);
        assert_eq!(out, "a star");
    }

    #[test]
    fn a_match_completed_while_unarmed_does_not_count_later() {
        let mut filter = filter(&["ab", "abcd"], false);
        let mut out = String::new();
        assert_eq!([filter.push("ab", false, &mut out), filter.push("xa", true, &mut out)], [None, None]);
        assert_eq!(filter.push("b", true, &mut out).unwrap(), "ab");
        assert_eq!(out, "abx");
    }
}
