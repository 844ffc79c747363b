//! Tells a call that has no marker from text.
//!
//! The reader and the grammar follow the same [`CallHead`], so whatever is read as a call has been held to its schema.

use std::sync::Arc;

use super::CallReader;
use crate::chat::output::ParsedOutput;
use crate::chat::tools::Tool;
use crate::structured_output::lark::literal;

/// The most blanks in a row. Without a limit, a model that must make a call could write blanks until its tokens ran
/// out.
const MAX_BLANKS: usize = 16;
const QUOTES: [&str; 2] = ["\"", "'"];

/// A sequence of steps, each of which matches one of its phrases. In a phrase, a space stands for any blanks, and `"`
/// for either quote.
pub type PhraseSteps = &'static [&'static [&'static str]];

/// The text around a tool's name that shows a call to be one.
pub struct CallHead {
    /// The markup that may come first, which a grammar sees as free text.
    pub wrapping: PhraseSteps,
    pub before: PhraseSteps,
    pub after: PhraseSteps,
}

#[derive(Clone, Copy, PartialEq)]
pub enum CallVerdict {
    Call,
    Text,
    Undecided,
}

impl CallHead {
    /// Returns the terminal for the head of a call of this tool.
    pub fn terminal(&self, name: &str) -> String {
        let blanks = format!(r" /[ \t\r\n]{{0,{MAX_BLANKS}}}/ ");
        let spell = |quote: &str| {
            let phrase = |phrase: &&str| {
                phrase.replace('"', quote).split(' ').map(literal).collect::<Vec<_>>().join(&blanks)
            };
            let step =
                |step: &&[&str]| format!("({})", step.iter().map(phrase).collect::<Vec<_>>().join(" | "));
            let steps = |steps: PhraseSteps| steps.iter().map(step).collect::<Vec<_>>().join(" ");
            format!("{} {} {}", steps(self.before), literal(name), steps(self.after))
        };
        let mut spellings = QUOTES.map(spell).to_vec();
        spellings.dedup();
        spellings.join(" | ")
    }

    /// Returns whether `text` starts with the head of a call of a tool that has one of these names.
    pub fn judge<'a>(&self, text: &str, names: impl Iterator<Item = &'a str> + Clone) -> CallVerdict {
        let mut verdict = CallVerdict::Text;
        for quote in QUOTES {
            let mut scan = HeadScan { quote, has_run_out: false };
            let rests = scan.steps(self.wrapping, vec![text]);
            let rests = scan.steps(self.before, rests);
            let pairs = rests.iter().flat_map(|rest| names.clone().map(move |name| (name, rest)));
            let rests = pairs.filter_map(|(name, rest)| scan.word(name, rest)).collect();
            if !scan.steps(self.after, rests).is_empty() {
                return CallVerdict::Call;
            } else if scan.has_run_out {
                verdict = CallVerdict::Undecided;
            }
        }
        verdict
    }
}

/// A scan of a text against a head. Each method returns what is left of the text after a match.
struct HeadScan {
    quote: &'static str,
    /// Whether the text has ended inside something that could still match.
    has_run_out: bool,
}

impl HeadScan {
    fn steps<'a>(&mut self, steps: PhraseSteps, texts: Vec<&'a str>) -> Vec<&'a str> {
        steps.iter().fold(texts, |texts, step| {
            let pairs = texts.iter().flat_map(|text| step.iter().map(move |phrase| (phrase, text)));
            pairs.filter_map(|(phrase, text)| self.phrase(phrase, text)).collect()
        })
    }

    fn phrase<'a>(&mut self, phrase: &str, mut text: &'a str) -> Option<&'a str> {
        for (index, word) in phrase.replace('"', self.quote).split(' ').enumerate() {
            let blanks = text.bytes().take(MAX_BLANKS).take_while(|byte| b" \t\r\n".contains(byte)).count();
            text = self.word(word, if index > 0 { &text[blanks..] } else { text })?;
        }
        Some(text)
    }

    fn word<'a>(&mut self, word: &str, text: &'a str) -> Option<&'a str> {
        self.has_run_out |= word.len() > text.len() && word.starts_with(text);
        text.strip_prefix(word)
    }
}

/// Holds text back until it has shown itself to be a call, and then gives it to the syntax's reader.
pub struct UnmarkedReader {
    judge: fn(&str, &[Tool]) -> CallVerdict,
    tools: Arc<[Tool]>,
    /// The text that is held back, until the reader has been given it.
    start: Option<String>,
    reader: Box<dyn CallReader>,
}

impl UnmarkedReader {
    pub fn around(
        reader: Box<dyn CallReader>,
        tools: Arc<[Tool]>,
        judge: fn(&str, &[Tool]) -> CallVerdict,
    ) -> Box<dyn CallReader> {
        Box::new(Self { judge, tools, start: Some(String::new()), reader })
    }
}

impl CallReader for UnmarkedReader {
    fn push(&mut self, character: char, out: &mut ParsedOutput) -> Option<usize> {
        let Some(start) = &mut self.start else { return self.reader.push(character, out) };
        if start.is_empty() && character.is_whitespace() {
            return None;
        }
        start.push(character);
        match (self.judge)(start, &self.tools) {
            CallVerdict::Undecided => None,
            // Another call may start at the second character. Every opening's first is one byte.
            CallVerdict::Text => Some(start.len() - 1),
            CallVerdict::Call => self.reader.replay(&self.start.take()?, out),
        }
    }

    fn finish(&mut self, out: &mut ParsedOutput) {
        // The end of the output decides as the end of a line would.
        if self
            .start
            .as_ref()
            .is_some_and(|start| (self.judge)(&format!("{start}\n"), &self.tools) == CallVerdict::Call)
            && let Some(start) = self.start.take()
            && self.reader.replay(&start, out).is_some()
        {
            return;
        }
        self.reader.finish(out);
    }
}

pub fn names(tools: &[Tool]) -> impl Iterator<Item = &str> + Clone {
    tools.iter().map(|tool| tool.name.as_str())
}
