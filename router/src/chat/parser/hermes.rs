//! One call as Qwen writes it: `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`.
//!
//! It counts as a call once the name is known and the arguments have begun, and from there they are
//! passed on as they come. Whatever goes wrong before that is given back as text.

use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::Output;

const OPENING: &str = "<tool_call>";
const CLOSING: &str = "</tool_call>";

pub struct Hermes {
    /// The opening tag with its padding, in case this is no call.
    opening: String,
    phase: Phase,
    json: Nesting,
}

enum Phase {
    /// The object so far, and whether it is still worth looking for arguments to pass on.
    Head { object: String, hopeful: bool },
    /// Those that have been passed on.
    Arguments(String),
    /// What has come since the arguments ended.
    Tail(String),
}

/// Where in a JSON text the last character was.
#[derive(Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    fn push(&mut self, character: char) {
        match character {
            _ if self.escaped => self.escaped = false,
            '\\' if self.in_string => self.escaped = true,
            '"' => self.in_string = !self.in_string,
            _ if self.in_string => {}
            '{' | '[' => self.depth += 1,
            '}' | ']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }

    /// Models put raw line breaks and lone backslashes into strings, which JSON forbids.
    fn repaired(&self, character: char) -> String {
        let written: String = match self.in_string && character < ' ' {
            true => Value::from(character.to_string()).to_string().trim_matches('"').into(),
            false => character.into(),
        };
        if self.escaped && !"\"\\/bfnrtu".contains(character) { format!("\\{written}") } else { written }
    }
}

impl Hermes {
    pub fn new(opening: String) -> Self {
        Self {
            opening,
            phase: Phase::Head { object: String::new(), hopeful: true },
            json: Nesting::default(),
        }
    }

    /// Once the call is over, returns what it has read beyond its end.
    pub fn push(&mut self, character: char, out: &mut Output) -> Option<String> {
        let (written, is_tag) = (self.json.repaired(character), character == '<' && !self.json.in_string);
        let is_stray = self.json.depth == 0 && character != '{' && !character.is_whitespace();
        self.json.push(character);
        match &mut self.phase {
            Phase::Head { object, .. } if is_tag || is_stray => {
                out.text(self.opening.clone() + object);
                return Some(character.into());
            }
            Phase::Head { object, hopeful } => {
                *object += &written;
                if *hopeful && character == '{' && self.json.depth == 2 && !self.json.in_string {
                    *hopeful = false;
                    if let Some(name) = name_before_arguments(object) {
                        out.begin_call(name);
                        out.arguments(character);
                        self.phase = Phase::Arguments(character.into());
                    }
                } else if character == '}' && self.json.depth == 0 {
                    let Some((name, arguments)) = whole_call(object) else {
                        out.text(self.opening.clone() + object);
                        return Some(String::new());
                    };
                    out.begin_call(name);
                    out.arguments(arguments);
                    out.end_call();
                    self.phase = Phase::Tail(String::new());
                }
            }
            // The model has left brackets open, so the call never becomes whole.
            Phase::Arguments(_) if is_tag => self.phase = Phase::Tail(written),
            Phase::Arguments(arguments) => {
                *arguments += &written;
                out.arguments(written);
                if self.json.depth == 1 {
                    if serde_json::from_str::<IgnoredAny>(arguments).is_ok() {
                        out.end_call();
                    }
                    self.phase = Phase::Tail(String::new());
                }
            }
            Phase::Tail(tail) if character == '}' => tail.clear(),
            Phase::Tail(tail) => {
                tail.push(character);
                if tail.ends_with(CLOSING) {
                    return Some(String::new());
                }
                if tail.ends_with(OPENING) {
                    return Some(OPENING.into());
                }
                // Without a closing tag, what follows the object is text again.
                let may_be_tag = [OPENING, CLOSING].iter().any(|tag| tag.starts_with(tail.trim_start()));
                return (self.json.depth == 0 && !may_be_tag).then(|| tail.clone());
            }
        }
        None
    }

    /// A call that was `cut` before it had a name is dropped, since it was not meant as text.
    pub fn finish(self, cut: bool, out: &mut Output) {
        if let (Phase::Head { object, .. }, false) = (self.phase, cut) {
            out.text(self.opening + &object);
        }
    }
}

fn is_arguments(key: &str) -> bool {
    key == "arguments" || key == "parameters"
}

fn name(call: &Map<String, Value>) -> Option<String> {
    call.get("name")?.as_str().filter(|name| !name.is_empty()).map(String::from)
}

/// `start` ends with the first bracket of some value.
fn name_before_arguments(start: &str) -> Option<String> {
    let call: Map<_, _> = serde_json::from_str(&format!("{start}}}}}")).ok()?;
    call.keys().next_back().filter(|key| is_arguments(key)).and_then(|_| name(&call))
}

/// For a call whose arguments are missing, come before the name, or are JSON text inside a string.
fn whole_call(object: &str) -> Option<(String, String)> {
    let call: Map<_, _> = serde_json::from_str(object).ok()?;
    let arguments = call.iter().find(|(key, _)| is_arguments(key)).map(|(_, value)| value.clone());
    let arguments = crate::chat::Conversation::arguments(arguments.unwrap_or_default());
    Some((name(&call)?, crate::chat::python::dumps(Some(&arguments).filter(|value| value.is_object())?)))
}
