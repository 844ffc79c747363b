//! Tells a call that has no marker from text.
//!
//! The reader and the grammar follow the same [`Head`], so whatever is read as a call has been held to its schema.

use std::sync::Arc;

use super::Reader;
use crate::chat::parser::Output;
use crate::chat::tools::Tool;
use crate::structure::lark::literal;

/// Unbounded, a model that must make a call could write blanks until its tokens ran out.
const MAX_BLANKS: usize = 16;
const QUOTES: [&str; 2] = ["\"", "'"];

/// Each step has one of its phrases. In a phrase, a space stands for any blanks, and `"` for either quote.
pub type Steps = &'static [&'static [&'static str]];

/// The text around a tool's name that shows a call to be one.
pub struct Head {
    /// Markup that may come first. To a grammar it is free text.
    pub wrapping: Steps,
    pub before: Steps,
    pub after: Steps,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Call,
    Text,
    Undecided,
}

impl Head {
    /// The terminal for the head of a call of this tool.
    pub fn terminal(&self, name: &str) -> String {
        let blanks = format!(r" /[ \t\r\n]{{0,{MAX_BLANKS}}}/ ");
        let spell = |quote: &str| {
            let phrase = |phrase: &&str| {
                phrase.replace('"', quote).split(' ').map(literal).collect::<Vec<_>>().join(&blanks)
            };
            let step =
                |step: &&[&str]| format!("({})", step.iter().map(phrase).collect::<Vec<_>>().join(" | "));
            let steps = |steps: Steps| steps.iter().map(step).collect::<Vec<_>>().join(" ");
            format!("{} {} {}", steps(self.before), literal(name), steps(self.after))
        };
        let mut spellings = QUOTES.map(spell).to_vec();
        spellings.dedup();
        spellings.join(" | ")
    }

    /// Whether `text` starts with the head of a call of a tool that has one of these names.
    pub fn judge<'a>(&self, text: &str, names: impl Iterator<Item = &'a str> + Clone) -> Verdict {
        let mut verdict = Verdict::Text;
        for quote in QUOTES {
            let mut scan = Scan { quote, has_run_out: false };
            let rests = scan.steps(self.wrapping, vec![text]);
            let rests = scan.steps(self.before, rests);
            let pairs = rests.iter().flat_map(|rest| names.clone().map(move |name| (name, rest)));
            let rests = pairs.filter_map(|(name, rest)| scan.word(name, rest)).collect();
            if !scan.steps(self.after, rests).is_empty() {
                return Verdict::Call;
            } else if scan.has_run_out {
                verdict = Verdict::Undecided;
            }
        }
        verdict
    }
}

/// Each method returns what is left of a text after a match.
struct Scan {
    quote: &'static str,
    /// The text has ended inside something that could still match.
    has_run_out: bool,
}

impl Scan {
    fn steps<'a>(&mut self, steps: Steps, texts: Vec<&'a str>) -> Vec<&'a str> {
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
pub struct Unmarked {
    judge: fn(&str, &[Tool]) -> Verdict,
    tools: Arc<[Tool]>,
    /// It is absent once the reader has had it.
    start: Option<String>,
    reader: Box<dyn Reader>,
}

impl Unmarked {
    pub fn around(
        reader: Box<dyn Reader>,
        tools: Arc<[Tool]>,
        judge: fn(&str, &[Tool]) -> Verdict,
    ) -> Box<dyn Reader> {
        Box::new(Self { judge, tools, start: Some(String::new()), reader })
    }
}

impl Reader for Unmarked {
    fn push(&mut self, character: char, out: &mut Output) -> Option<usize> {
        let Some(start) = &mut self.start else { return self.reader.push(character, out) };
        if start.is_empty() && character.is_whitespace() {
            return None;
        }
        start.push(character);
        match (self.judge)(start, &self.tools) {
            Verdict::Undecided => None,
            // Another call may start at the second character. Every opening's first is one byte.
            Verdict::Text => Some(start.len() - 1),
            Verdict::Call => self.reader.replay(&self.start.take()?, out),
        }
    }

    fn finish(&mut self, out: &mut Output) {
        // The end of the output decides as the end of a line would.
        if self
            .start
            .as_ref()
            .is_some_and(|start| (self.judge)(&format!("{start}\n"), &self.tools) == Verdict::Call)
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
