//! Turns one string, as models write it in JSON or Python, into a JSON string while it is being written.
//!
//! Models forget to escape the quotes in code. So a quote closes a string only before what can follow one, and not
//! while it pairs with an earlier quote inside the string.

use std::mem::take;

use serde_json::Value;

#[derive(Default)]
pub struct LenientString {
    quote: char,
    /// Whether Python's escapes count, and strings that stand side by side are one.
    is_python: bool,
    is_raw: bool,
    is_triple: bool,
    /// The last character of the string's text.
    last: Option<char>,
    has_open_quote: bool,
    /// The escape sequence that has begun, if any.
    escape: String,
    /// The number of quotes that may be closing the string.
    quotes: usize,
    /// The blanks that have come after those quotes.
    blanks: String,
}

/// What a string is part of, which says what can follow it.
#[derive(Clone, Copy, PartialEq)]
pub enum StringContext {
    Key,
    InBrackets,
    InParentheses,
}

impl LenientString {
    pub fn new(quote: char, is_python: bool, is_raw: bool) -> Self {
        Self { quote, is_python, is_raw, ..Self::default() }
    }

    /// Reads a character. If the string has ended before `character`, returns the blanks between the two.
    pub fn push(&mut self, character: char, context: StringContext, out: &mut String) -> Option<String> {
        if !self.escape.is_empty() {
            return self.in_escape(character, context, out);
        }
        if character == self.quote && self.blanks.is_empty() {
            if self.quotes == 1 && self.last.is_none() && !self.is_triple {
                self.is_triple = true;
                self.quotes = 0;
                return None;
            } else if self.quotes == 0 || self.is_triple {
                self.quotes += 1;
                return None;
            }
        }
        if self.quotes > 0 {
            if self.ends_before(character, context) {
                self.finish(out);
                return Some(take(&mut self.blanks));
            } else if character.is_whitespace() && !self.is_triple {
                self.blanks.push(character);
                return None;
            } else if self.is_python && !self.is_triple && !self.has_open_quote && "\"'".contains(character) {
                *self = Self { last: Some(character), ..Self::new(character, true, false) };
                return None;
            }
            let is_apostrophe = self.quote == '\''
                && self.last.is_some_and(char::is_alphanumeric)
                && (character.is_alphanumeric() || !self.blanks.is_empty());
            self.has_open_quote = !self.has_open_quote && !is_apostrophe;
            let text = self.quote.to_string().repeat(take(&mut self.quotes)) + &take(&mut self.blanks);
            self.write(&text, out);
            return self.push(character, context, out);
        }
        if character == '\\' {
            self.escape.push(character);
            self.last = Some(character);
        } else {
            self.write(&character.to_string(), out);
        }
        None
    }

    /// Closes the string. Returns false if the model had not, so that it may have lost its end.
    pub fn finish(&mut self, out: &mut String) -> bool {
        let closing = if self.is_triple { 3 } else { 1 };
        self.write(&self.quote.to_string().repeat(self.quotes.saturating_sub(closing)), out);
        out.push('"');
        self.quotes >= closing && (self.is_triple || !self.has_open_quote)
    }

    fn ends_before(&self, character: char, context: StringContext) -> bool {
        match character {
            _ if self.is_triple => self.quotes >= 3,
            _ if context == StringContext::Key => true,
            _ if self.has_open_quote => false,
            ',' | ':' | '}' | ']' => true,
            ')' => context == StringContext::InParentheses,
            '/' | '#' | '+' => !self.blanks.is_empty(),
            // A comma or a bracket is missing at the end of a line.
            '"' | '\'' => self.blanks.contains('\n') && !self.is_python,
            '<' => self.blanks.contains('\n'),
            _ => false,
        }
    }

    fn write(&mut self, text: &str, out: &mut String) {
        let quoted = Value::from(text).to_string();
        *out += &quoted[1..quoted.len() - 1];
        self.last = text.chars().last().or(self.last);
    }

    fn in_escape(&mut self, character: char, context: StringContext, out: &mut String) -> Option<String> {
        let escape = take(&mut self.escape) + &character.to_string();
        let is_python = self.is_python || self.is_triple || self.quote == '\'';
        let shapes = [r"\uhhhh", r"\uDHhh\uDhhh", r"\xhh", r"\Uhhhhhhhh", r"\ooo"];
        let shapes = &shapes[..if is_python { 5 } else { 2 }];
        let read = if self.is_raw {
            Some((escape.clone(), escape.len()))
        } else if serde_json::from_str::<String>(&format!("\"{escape}\"")).is_ok() {
            *out += &escape;
            return None;
        } else if shapes.iter().any(|shape| escape.len() < shape.len() && fits(&escape, shape)) {
            self.escape = escape;
            return None;
        } else if escape.get(..6).is_some_and(|unit| fits(unit, r"\uDhhh")) {
            // Half a surrogate pair is a lost character.
            Some((char::REPLACEMENT_CHARACTER.into(), 6))
        } else {
            python_escape(&escape).filter(|_| is_python || character == '\'' && escape.len() == 2)
        };
        // Any other backslash stands for itself.
        let (text, bytes) = read.unwrap_or(("\\".into(), 1));
        self.write(&text, out);
        escape[bytes..].chars().find_map(|character| self.push(character, context, out))
    }
}

/// Returns what an escape that JSON lacks stands for, and how many bytes of `escape` it takes.
fn python_escape(escape: &str) -> Option<(String, usize)> {
    let code = |digits: std::ops::Range<usize>, radix| {
        let code = u32::from_str_radix(escape.get(digits.clone())?, radix).ok()?;
        Some((char::from_u32(code)?.into(), digits.end))
    };
    match escape.as_bytes()[1] {
        b'\'' => Some(("'".into(), 2)),
        b'\n' => Some((String::new(), 2)),
        b'a' => Some(("\x07".into(), 2)),
        b'v' => Some(("\x0b".into(), 2)),
        b'x' => code(2..4, 16),
        b'U' => code(2..10, 16),
        _ => code(1..1 + escape[1..].chars().take_while(|digit| digit.is_digit(8)).count(), 8),
    }
}

/// Returns whether `text` starts as `shape` does. In `shape`, `o` is an octal digit, `h` a hexadecimal one, and `H` one
/// that begins a high surrogate after a `D`.
fn fits(text: &str, shape: &str) -> bool {
    text.chars().zip(shape.chars()).all(|(character, wanted)| match wanted {
        'o' => character.is_digit(8),
        'h' => character.is_ascii_hexdigit(),
        'H' => "89abAB".contains(character),
        'D' => "dD".contains(character),
        _ => character == wanted,
    })
}
