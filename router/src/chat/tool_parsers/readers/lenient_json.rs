//! Turns one value, as models write it, into valid JSON while it is being written.
//!
//! JSON passes through unchanged. Python's literals, bare words, comments, and missing or surplus commas and
//! brackets are read as what they plainly mean. Where keys and values do not pair up, the value is not whole.

use std::mem::take;

use serde_json::{Number, Value};

use super::lenient_string::{LenientString, StringContext};

const BLANKS: [char; 4] = [' ', '\t', '\r', '\n'];

/// Where the value has ended.
#[derive(Clone, Copy, PartialEq)]
pub enum ValueEnd {
    /// The character is the value's last.
    Here,
    /// The character belongs to what follows the value.
    Before,
}

#[derive(Default)]
pub struct LenientJson {
    containers: Vec<Container>,
    token: JsonToken,
    /// The blanks and separators since the last token.
    gap: String,
    has_begun: bool,
    is_python: bool,
    is_damaged: bool,
}

struct Container {
    is_object: bool,
    /// The bracket that closes the container.
    closing: char,
    /// How many keys and values the container has had.
    tokens: usize,
}

#[derive(Default)]
enum JsonToken {
    #[default]
    None,
    String(LenientString, StringContext),
    /// A slash, which may open a comment.
    Slash,
    /// `last` is the comment's last character so far.
    Comment {
        is_block: bool,
        last: char,
    },
    /// A number, a constant or an unquoted text, with the number of its open parentheses.
    Word {
        text: String,
        is_key: bool,
        parentheses: usize,
    },
}

impl LenientJson {
    /// Returns the reader for a value in a call that is written in Python.
    pub fn python() -> Self {
        Self { is_python: true, ..Self::default() }
    }

    /// Returns the value that `text` holds, if it holds just one and closes it.
    pub fn parse(text: &str) -> Option<Value> {
        let mut reader = Self::default();
        let mut json = String::new();
        let mut characters = text.trim().chars();
        let is_whole = match characters.find_map(|character| reader.push(character, &mut json)) {
            Some(end) => end == ValueEnd::Here && characters.next().is_none(),
            None => reader.has_begun && reader.depth() == 0,
        };
        (is_whole && reader.finish(&mut json)).then(|| json.parse().ok())?
    }

    pub fn depth(&self) -> usize {
        self.containers.len()
    }

    /// Returns whether the outermost object waits for its next key.
    pub fn expects_key(&self) -> bool {
        self.depth() == 1 && matches!(self.token, JsonToken::None) && self.is_at_key()
    }

    pub fn push(&mut self, character: char, out: &mut String) -> Option<ValueEnd> {
        if self.continues_token(character, out) {
            return None;
        }
        match character {
            _ if self.has_begun && self.containers.is_empty() => return Some(ValueEnd::Before),
            '<' | ',' | '}' | ']' | ')' if character == '<' || self.containers.is_empty() => {
                self.finish(out);
                return Some(ValueEnd::Before);
            }
            ',' | ':' | '=' => self.gap.push(character),
            _ if character.is_whitespace() => self.gap.push(character),
            '}' | ']' | ')' => {
                // A bracket closes the innermost container of its kind, and all that are open inside that.
                let own = self.containers.iter().rposition(|container| container.closing == character);
                let remaining = own.unwrap_or(self.depth() - 1);
                while self.depth() > remaining {
                    self.close(out);
                }
                return self.containers.is_empty().then_some(ValueEnd::Here);
            }
            '{' | '[' | '(' => {
                if self.begin(out) {
                    *out += "\"\"";
                    self.begin(out);
                }
                self.open(character, character == '{', out);
            }
            '"' | '\'' => {
                let is_key = self.begin(out);
                self.open_string(LenientString::new(character, self.is_python, false), is_key, out);
            }
            '/' if self.depth() > 0 => self.token = JsonToken::Slash,
            '#' if self.depth() > 0 => self.token = JsonToken::Comment { is_block: false, last: character },
            _ => {
                self.token =
                    JsonToken::Word { is_key: self.begin(out), text: character.into(), parentheses: 0 }
            }
        }
        None
    }

    /// Closes whatever is open. Returns false if some of the value may be lost or misread.
    pub fn finish(&mut self, out: &mut String) -> bool {
        self.end_word(out);
        self.is_damaged |= match take(&mut self.token) {
            JsonToken::String(mut string, _) => !string.finish(out),
            token => !matches!(token, JsonToken::None),
        };
        if !std::mem::replace(&mut self.has_begun, true) {
            *out += "null";
        }
        while self.depth() > 0 {
            self.close(out);
        }
        !self.is_damaged
    }

    /// Returns false if no token is open, or if it has ended before `character`.
    fn continues_token(&mut self, character: char, out: &mut String) -> bool {
        match &mut self.token {
            JsonToken::None => return false,
            JsonToken::String(string, context) => {
                let Some(blanks) = string.push(character, *context, out) else { return true };
                self.token = JsonToken::None;
                self.gap = blanks;
                return false;
            }
            JsonToken::Slash if "/*".contains(character) => {
                self.token = JsonToken::Comment { is_block: character == '*', last: ' ' };
            }
            JsonToken::Slash => {
                self.token = JsonToken::Word { is_key: self.begin(out), text: "/".into(), parentheses: 0 };
                return self.continues_token(character, out);
            }
            JsonToken::Comment { is_block: true, last: '*' } if character == '/' => {
                self.token = JsonToken::None
            }
            JsonToken::Comment { is_block: false, .. } if character == '\n' => self.token = JsonToken::None,
            JsonToken::Comment { last, .. } => *last = character,
            JsonToken::Word { text, is_key: false, .. } if text == "dict" && character == '(' => {
                self.token = JsonToken::None;
                self.open(character, true, out);
            }
            JsonToken::Word { text, is_key, .. } if "\"'".contains(character) && is_string_prefix(text) => {
                let string = LenientString::new(character, true, text.contains(['r', 'R']));
                let is_key = *is_key;
                self.open_string(string, is_key, out);
            }
            JsonToken::Word { text, is_key, parentheses } => {
                let ends_it = "]}\n<".contains(character)
                    || *parentheses == 0 && ",)\"".contains(character)
                    || *is_key && ":=".contains(character)
                    || text.ends_with(BLANKS) && "/#".contains(character);
                if ends_it {
                    self.end_word(out);
                    return false;
                }
                *parentheses = *parentheses + usize::from(character == '(') - usize::from(character == ')');
                text.push(character);
            }
        }
        true
    }

    fn open(&mut self, bracket: char, is_object: bool, out: &mut String) {
        out.push(if is_object { '{' } else { '[' });
        let closing = match bracket {
            '{' => '}',
            '[' => ']',
            _ => ')',
        };
        self.containers.push(Container { is_object, closing, tokens: 0 });
    }

    fn open_string(&mut self, string: LenientString, is_key: bool, out: &mut String) {
        let context = match self.containers.last() {
            _ if is_key => StringContext::Key,
            Some(container) if container.closing != ')' => StringContext::InBrackets,
            _ => StringContext::InParentheses,
        };
        out.push('"');
        self.token = JsonToken::String(string, context);
    }

    fn is_at_key(&self) -> bool {
        self.containers
            .last()
            .is_some_and(|container| container.is_object && container.tokens.is_multiple_of(2))
    }

    /// Writes the separator that the next token needs. Returns whether that token is a key.
    fn begin(&mut self, out: &mut String) -> bool {
        let gap = take(&mut self.gap);
        let is_key = self.is_at_key();
        self.has_begun = true;
        let Some(container) = self.containers.last_mut() else { return false };
        let needed = match container.tokens {
            0 => "",
            _ if container.is_object && !is_key => ":",
            _ => ",",
        };
        container.tokens += 1;
        self.is_damaged |= gap.contains([':', '=']) != (needed == ":");
        if gap.trim_matches(BLANKS) == needed {
            *out += &gap;
        } else if !needed.is_empty() {
            out.extend([needed, " "]);
        }
        is_key
    }

    fn close(&mut self, out: &mut String) {
        let gap = take(&mut self.gap);
        let container = self.containers.pop().expect("one is open");
        if container.is_object && container.tokens % 2 == 1 {
            *out += ": null";
            self.is_damaged = true;
        }
        if gap.trim_matches(BLANKS).is_empty() {
            *out += &gap;
        }
        out.push(if container.is_object { '}' } else { ']' });
    }

    fn end_word(&mut self, out: &mut String) {
        let JsonToken::Word { text, is_key, .. } = &self.token else { return };
        let word = text.trim_end();
        self.gap = text[word.len()..].into();
        match word {
            _ if *is_key => *out += &Value::from(word).to_string(),
            "True" | "true" => *out += "true",
            "False" | "false" => *out += "false",
            "None" | "null" => *out += "null",
            _ if word.parse::<Number>().is_ok() => *out += word,
            _ => *out += &python_number(word).map_or_else(|| Value::from(word), Value::from).to_string(),
        }
        self.token = JsonToken::None;
    }
}

fn is_string_prefix(word: &str) -> bool {
    ["r", "b", "u", "f", "rb", "br", "rf", "fr"].iter().any(|prefix| prefix.eq_ignore_ascii_case(word))
}

/// Reads the spellings that JSON lacks, such as `.5`, `2.`, `1_000` and `0xff`.
fn python_number(word: &str) -> Option<Number> {
    let digits = word.starts_with(|first: char| first.is_ascii_digit() || "-.".contains(first));
    let word = digits.then(|| word.replace('_', ""))?;
    if let Some(hexadecimal) = word.strip_prefix("0x") {
        return u64::from_str_radix(hexadecimal, 16).ok().map(Number::from);
    }
    word.parse().ok().or_else(|| Number::from_f64(word.parse().ok().filter(|_| word.contains('.'))?))
}
