//! Turns one value, as models write it, into valid JSON while it is being written.
//!
//! JSON passes through unchanged. Python's literals, bare words, raw line breaks, unknown escapes, and
//! missing or surplus commas and brackets are read as what they plainly mean.

use std::mem::take;

use serde_json::Value;

const BLANKS: [char; 4] = [' ', '\t', '\r', '\n'];

/// Where the value has ended.
#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Here,
    /// The character belongs to what follows the value.
    Before,
}

#[derive(Default)]
pub struct LenientJson {
    containers: Vec<Container>,
    token: Token,
    /// The blanks and separators since the last token.
    gap: String,
    has_begun: bool,
}

struct Container {
    is_object: bool,
    /// How many keys and values it has had.
    tokens: usize,
}

#[derive(Default)]
enum Token {
    #[default]
    None,
    /// `escape` is the escape sequence that has begun, if any.
    String { quote: char, escape: String },
    /// A number, a constant or an unquoted text, with the number of its open parentheses.
    Word { text: String, is_key: bool, parentheses: usize },
}

impl LenientJson {
    /// The value that `text` holds, if it holds just one and closes it.
    pub fn parse(text: &str) -> Option<Value> {
        let (mut reader, mut json, mut characters) = (Self::default(), String::new(), text.trim().chars());
        let is_whole = match characters.find_map(|character| reader.push(character, &mut json)) {
            Some(end) => end == End::Here && characters.next().is_none(),
            None => reader.has_begun && reader.depth() == 0 && reader.finish(&mut json),
        };
        json.parse().ok().filter(|_| is_whole)
    }

    pub fn depth(&self) -> usize {
        self.containers.len()
    }

    /// Whether the outermost object waits for its next key.
    pub fn expects_key(&self) -> bool {
        self.depth() == 1 && matches!(self.token, Token::None) && self.is_at_key()
    }

    pub fn push(&mut self, character: char, out: &mut String) -> Option<End> {
        match &mut self.token {
            Token::String { .. } => return self.in_string(character, out),
            Token::Word { text, is_key, parentheses } => {
                let ends_it = "]}\n<".contains(character)
                    || *parentheses == 0 && ",)\"".contains(character)
                    || *is_key && ":=".contains(character);
                if !ends_it {
                    *parentheses =
                        *parentheses + usize::from(character == '(') - usize::from(character == ')');
                    text.push(character);
                    return None;
                }
                self.end_word(out);
                if self.containers.is_empty() {
                    return Some(End::Before);
                }
            }
            Token::None => {}
        }
        match character {
            '<' | ',' | '}' | ']' | ')' if character == '<' || self.containers.is_empty() => {
                self.finish(out);
                return Some(End::Before);
            }
            ',' | ':' | '=' => self.gap.push(character),
            _ if character.is_whitespace() => self.gap.push(character),
            '}' | ']' | ')' => {
                // A bracket closes the innermost container of its kind, and all that are open inside that.
                let own =
                    self.containers.iter().rposition(|container| container.is_object == (character == '}'));
                (own.unwrap_or(self.depth() - 1)..self.depth()).for_each(|_| self.close(out));
                return self.containers.is_empty().then_some(End::Here);
            }
            '{' | '[' | '(' => {
                if self.begin(out) {
                    *out += "\"\"";
                    self.begin(out);
                }
                out.push(if character == '{' { '{' } else { '[' });
                self.containers.push(Container { is_object: character == '{', tokens: 0 });
            }
            '"' | '\'' => {
                self.begin(out);
                out.push('"');
                self.token = Token::String { quote: character, escape: String::new() };
            }
            _ => self.token = Token::Word { is_key: self.begin(out), text: character.into(), parentheses: 0 },
        }
        None
    }

    /// Closes whatever is open. Returns false if that includes a string, which may have lost its end.
    pub fn finish(&mut self, out: &mut String) -> bool {
        self.end_word(out);
        let is_in_string = matches!(take(&mut self.token), Token::String { .. });
        if is_in_string {
            out.push('"');
        }
        if !std::mem::replace(&mut self.has_begun, true) {
            *out += "null";
        }
        (0..self.depth()).for_each(|_| self.close(out));
        !is_in_string
    }

    fn is_at_key(&self) -> bool {
        self.containers
            .last()
            .is_some_and(|container| container.is_object && container.tokens.is_multiple_of(2))
    }

    /// Writes the separator that the next token needs. Returns whether that token is a key.
    fn begin(&mut self, out: &mut String) -> bool {
        let (gap, is_key) = (take(&mut self.gap), self.is_at_key());
        self.has_begun = true;
        let Some(container) = self.containers.last_mut() else { return false };
        let needed = match container.tokens {
            0 => "",
            _ if container.is_object && !is_key => ":",
            _ => ",",
        };
        container.tokens += 1;
        if gap.trim_matches(BLANKS) == needed {
            *out += &gap;
        } else if !needed.is_empty() {
            out.extend([needed, " "]);
        }
        is_key
    }

    fn close(&mut self, out: &mut String) {
        let (gap, container) = (take(&mut self.gap), self.containers.pop().expect("one is open"));
        if container.is_object && container.tokens % 2 == 1 {
            *out += ": null";
        }
        if gap.trim_matches(BLANKS).is_empty() {
            *out += &gap;
        }
        out.push(if container.is_object { '}' } else { ']' });
    }

    fn end_word(&mut self, out: &mut String) {
        let Token::Word { text, is_key, .. } = &self.token else { return };
        let word = text.trim_end();
        self.gap = text[word.len()..].into();
        match word {
            _ if *is_key => *out += &Value::from(word).to_string(),
            "True" | "true" => *out += "true",
            "False" | "false" => *out += "false",
            "None" | "null" => *out += "null",
            _ if word.parse::<serde_json::Number>().is_ok() => *out += word,
            _ => *out += &Value::from(word).to_string(),
        }
        self.token = Token::None;
    }

    fn in_string(&mut self, character: char, out: &mut String) -> Option<End> {
        let Token::String { quote, escape } = &mut self.token else { return None };
        if escape.is_empty() && character == *quote {
            out.push('"');
            self.token = Token::None;
            return self.containers.is_empty().then_some(End::Here);
        }
        if escape.is_empty() && character != '\\' {
            let quoted = Value::from(character.to_string()).to_string();
            *out += &quoted[1..quoted.len() - 1];
            return None;
        }
        escape.push(character);
        match serde_json::from_str::<String>(&format!("\"{escape}\"")) {
            Ok(_) => *out += &take(escape),
            Err(_) if escape == "\\'" => *out += &take(escape)[1..],
            Err(_) if is_unfinished(escape) => {}
            // Half a surrogate pair is a lost character. Any other backslash stands for itself.
            Err(_) => {
                let is_surrogate = escape.get(..6).is_some_and(|unit| fits(unit, r"\uDhhh"));
                *out += if is_surrogate { "\\ufffd" } else { "\\\\" };
                let rest = take(escape).split_off(if is_surrogate { 6 } else { 1 });
                return rest.chars().find_map(|character| self.in_string(character, out));
            }
        }
        None
    }
}

/// Whether more characters could make a valid escape of it.
fn is_unfinished(escape: &str) -> bool {
    escape.len() < 6 && fits(escape, r"\uhhhh") || escape.len() < 12 && fits(escape, r"\uDHhh\uDhhh")
}

/// In `shape`, `h` is any hexadecimal digit, and `H` one that begins a high surrogate after a `D`.
fn fits(text: &str, shape: &str) -> bool {
    text.chars().zip(shape.chars()).all(|(character, wanted)| match wanted {
        'h' => character.is_ascii_hexdigit(),
        'H' => "89abAB".contains(character),
        'D' => "dD".contains(character),
        _ => character == wanted,
    })
}
