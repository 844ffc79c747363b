//! Reads calls that have a tag for each argument, and turns the arguments into JSON on the way.

use std::collections::BTreeSet;
use std::mem::{replace, take};
use std::sync::Arc;

use serde_json::Value;

use super::lenient_json::LenientJson;
use super::{Reader, find};
use crate::chat::parser::{Output, Until};
use crate::chat::python::dumps;
use crate::chat::tools::Tool;
use crate::structure::parts::{type_of, types};

pub struct Tags {
    /// Every tag starts with one of these.
    pub starts: &'static [&'static str],
    /// A value ends at its closing tag, or at the tag that follows where the model forgot it.
    pub value_endings: &'static [&'static str],
    /// Whether a newline after a value's opening tag belongs to the tag.
    pub pads_values: bool,
    /// Whether tags around something that is no call are text. Otherwise they are never shown.
    pub gives_back_markup: bool,
    pub read: fn(&str) -> Tag,
}

pub enum Tag {
    Call(String),
    /// Unless the tag says whether the value is a string, the tool's schema decides.
    Parameter {
        name: String,
        is_string: Option<bool>,
    },
    EndOfCall,
    EndOfBlock,
    Other,
}

pub struct TagReader {
    tags: &'static Tags,
    tools: Arc<[Tool]>,
    place: Place,
    /// The name of the open call.
    call: Option<String>,
    has_call: bool,
    /// What the model has written in the open call, outside any parameter.
    stray: String,
}

enum Place {
    BetweenTags,
    /// In words that the model has put between tags.
    Stray,
    Tag {
        text: String,
        quoted: bool,
    },
    Value(Parameter),
}

struct Parameter {
    until: Until,
    is_at_start: bool,
    /// A value that can only be a string is passed on as it comes. Any other is held in `text`.
    types: BTreeSet<String>,
    text: String,
}

impl TagReader {
    pub fn new(tags: &'static Tags, tools: Arc<[Tool]>) -> Self {
        Self { tags, tools, place: Place::BetweenTags, call: None, has_call: false, stray: String::new() }
    }

    /// Reads text that is no tag.
    fn stray(&mut self, text: &str, out: &mut Output) -> Option<usize> {
        self.place = Place::Stray;
        if self.call.is_some() {
            self.stray += text;
        } else if self.tags.gives_back_markup {
            return Some(0);
        } else {
            out.text(text);
        }
        out.settle();
        None
    }

    fn obey(&mut self, tag: &str, out: &mut Output) -> Option<usize> {
        let tag = (self.tags.read)(tag);
        if matches!(tag, Tag::Call(_) | Tag::EndOfCall | Tag::EndOfBlock) {
            self.end_call(true, out);
        }
        let is_over = matches!(tag, Tag::EndOfBlock);
        match (tag, &self.call) {
            (Tag::Call(name), _) => {
                out.begin_call(name.clone());
                (self.call, self.has_call) = (Some(name), true);
            }
            (Tag::Parameter { name, is_string }, Some(call)) => {
                let schema =
                    find(&self.tools, call).map(|tool| types(&tool.parameters, &tool.properties()[&name]));
                let types: BTreeSet<_> = match is_string {
                    Some(true) => ["string".into()].into(),
                    Some(false) => BTreeSet::new(),
                    None => schema.into_iter().flatten().map(String::from).collect(),
                };
                out.key(&name);
                let until = Until::new(self.tags.value_endings, "");
                let parameter =
                    Parameter { until, is_at_start: self.tags.pads_values, types, text: String::new() };
                out.arguments(if parameter.is_string() { "\"" } else { "" });
                self.place = Place::Value(parameter);
            }
            _ => {}
        }
        if self.has_call || !self.tags.gives_back_markup {
            out.settle();
        }
        is_over.then_some(0)
    }

    /// A JSON object in place of the parameters is read as them. Other stray words become text.
    fn end_call(&mut self, is_whole: bool, out: &mut Output) {
        if self.call.take().is_none() {
            return;
        }
        let mut stray = take(&mut self.stray);
        if let Some(Value::Object(arguments)) = LenientJson::parse(&stray) {
            for (key, value) in arguments {
                out.key(&key);
                out.arguments(dumps(&value));
            }
            stray.clear();
        }
        out.arguments('}');
        out.end_call(is_whole);
        out.text(stray.trim_end());
    }
}

impl Reader for TagReader {
    fn push(&mut self, character: char, out: &mut Output) -> Option<usize> {
        match replace(&mut self.place, Place::BetweenTags) {
            Place::BetweenTags | Place::Stray if character == '<' => {
                self.place = Place::Tag { text: character.into(), quoted: false };
            }
            Place::BetweenTags if character.is_whitespace() => {}
            Place::BetweenTags | Place::Stray => return self.stray(&character.to_string(), out),
            Place::Tag { mut text, quoted } => {
                text.push(character);
                if !self.tags.starts.iter().any(|start| start.starts_with(&text) || text.starts_with(start)) {
                    text.pop();
                    return self
                        .stray(&text, out)
                        .map(|_| character.len_utf8())
                        .or_else(|| self.push(character, out));
                }
                if character == '>' && !quoted {
                    return self.obey(&text, out);
                }
                self.place = Place::Tag { text, quoted: quoted != (character == '"') };
            }
            Place::Value(mut parameter) => match parameter.push(character, out) {
                None => self.place = Place::Value(parameter),
                Some(ending) => {
                    parameter.close(out);
                    return ending.chars().find_map(|character| self.push(character, out));
                }
            },
        }
        None
    }

    fn finish(&mut self, out: &mut Output) {
        let mut is_whole = true;
        if let Place::Value(mut parameter) = replace(&mut self.place, Place::BetweenTags) {
            let held = parameter.until.take_held();
            parameter.write(&held, out);
            parameter.close(out);
            is_whole = false;
        }
        self.end_call(is_whole, out);
        if self.has_call || !self.tags.gives_back_markup {
            out.settle();
        }
    }
}

impl Parameter {
    fn is_string(&self) -> bool {
        self.types.iter().eq(["string"])
    }

    /// Returns the tag, or the start of it, that has ended the value.
    fn push(&mut self, character: char, out: &mut Output) -> Option<&'static str> {
        let mut text = String::new();
        let ending = self.until.push(character, &mut text);
        self.write(&text, out);
        ending
    }

    fn write(&mut self, mut text: &str, out: &mut Output) {
        if !text.is_empty() && take(&mut self.is_at_start) {
            text = text.strip_prefix('\n').unwrap_or(text);
        }
        if self.is_string() {
            let quoted = Value::from(text).to_string();
            out.arguments(&quoted[1..quoted.len() - 1]);
        } else {
            self.text += text;
        }
    }

    /// Where a string is allowed, text is read as another type only if it is plainly one that is allowed too.
    fn close(self, out: &mut Output) {
        if self.is_string() {
            return out.arguments('"');
        }
        let (text, may_be_string) = (self.text.trim(), self.types.contains("string"));
        let is_json = text.parse::<Value>().is_ok();
        let is_clear =
            is_json || !text.starts_with(['[', '{', '(']) || !may_be_string && !self.types.is_empty();
        let fits = |value: &Value| match may_be_string {
            true => !value.is_string() && self.types.contains(type_of(value)),
            false => is_json || !value.is_string(),
        };
        out.arguments(match LenientJson::parse(text).filter(|value| is_clear && fits(value)) {
            Some(_) if is_json => text.into(),
            Some(value) => dumps(&value),
            None => Value::from(self.text.as_str()).to_string(),
        });
    }
}
