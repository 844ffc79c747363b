//! Reads calls that have a tag for each argument, and turns the arguments into JSON on the way.

use std::collections::BTreeSet;
use std::mem::{replace, take};
use std::sync::Arc;

use serde_json::Value;

use super::CallReader;
use super::lenient_json::LenientJson;
use crate::chat::marker_scanner::MarkerScanner;
use crate::chat::output::ParsedOutput;
use crate::chat::python::dumps;
use crate::chat::tools::{Tool, find_tool};
use crate::structured_output::parts::{TYPES, type_of, types};

pub struct Tags {
    /// The texts with which a tag can start.
    pub starts: &'static [&'static str],
    /// A value ends at its closing tag, or at the tag that follows where the model forgot it.
    pub value_endings: &'static [&'static str],
    /// An ending that may just as well be text, and so counts only if another tag follows it.
    pub doubtful_ending: Option<&'static str>,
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
    position: TagPosition,
    /// The name of the open call.
    call: Option<String>,
    has_call: bool,
    /// The text that the model has written in the open call, outside any parameter.
    stray: String,
}

enum TagPosition {
    BetweenTags,
    /// The reader is in words that the model has put between tags.
    Stray,
    Tag {
        text: String,
        quoted: bool,
    },
    Value(OpenParameter),
}

struct OpenParameter {
    scanner: MarkerScanner,
    is_at_start: bool,
    /// The JSON types that the value may have. A value that can only be a string is passed on as it comes, and any
    /// other is held in `text`.
    types: BTreeSet<String>,
    text: String,
    /// Whether a grammar has kept its strings from starting as a list or an object does.
    is_strict: bool,
    /// The text that has come since a doubtful ending.
    after_ending: Option<String>,
}

impl TagReader {
    pub fn new(tags: &'static Tags, tools: Arc<[Tool]>) -> Self {
        Self {
            tags,
            tools,
            position: TagPosition::BetweenTags,
            call: None,
            has_call: false,
            stray: String::new(),
        }
    }

    /// Reads text that is no tag.
    fn stray(&mut self, text: &str, out: &mut ParsedOutput) -> Option<usize> {
        self.position = TagPosition::Stray;
        if self.call.is_some() {
            self.stray += text;
        } else if self.tags.gives_back_markup {
            return Some(0);
        } else {
            out.text(text);
        }
        out.commit(0);
        None
    }

    /// Ends a tag that has reached a line's end or the next tag, and so lacks its `>` or one of its quotes.
    fn end_broken_tag(&mut self, text: &str, next: char, out: &mut ParsedOutput) -> Option<usize> {
        let (tag, rest) = text.split_at(text.find('>').map_or(text.len(), |at| at + 1));
        let rest = format!("{rest}{next}");
        let stop = match (self.tags.read)(tag) {
            Tag::Other => self.stray(tag, out),
            tag => self.apply_tag(tag, rest.len(), out),
        };
        stop.map(|_| rest.len()).or_else(|| self.replay(&rest, out))
    }

    /// Acts on a tag, after which `unread` more bytes have come.
    fn apply_tag(&mut self, tag: Tag, unread: usize, out: &mut ParsedOutput) -> Option<usize> {
        if matches!(tag, Tag::Call(_) | Tag::EndOfCall | Tag::EndOfBlock) {
            self.end_call(true, out);
        }
        let is_over = matches!(tag, Tag::EndOfBlock);
        match (tag, &self.call) {
            (Tag::Call(name), _) => {
                out.begin_call(name.clone());
                self.call = Some(name);
                self.has_call = true;
            }
            (Tag::Parameter { name, is_string }, Some(call)) => {
                let tool = find_tool(&self.tools, call);
                let schema = tool.map(|tool| types(&tool.parameters, tool.parameter(&name)));
                let types: BTreeSet<_> = match is_string {
                    Some(true) => ["string".into()].into(),
                    Some(false) => BTreeSet::new(),
                    None => schema.into_iter().flatten().map(String::from).collect(),
                };
                out.key(&name);
                let parameter = OpenParameter {
                    scanner: MarkerScanner::new(self.tags.value_endings, ""),
                    is_at_start: self.tags.pads_values,
                    is_strict: tool.is_some_and(|tool| tool.strict) && types.len() < TYPES.len(),
                    types,
                    text: String::new(),
                    after_ending: None,
                };
                out.arguments(if parameter.is_string() { "\"" } else { "" });
                self.position = TagPosition::Value(parameter);
            }
            _ => {}
        }
        if self.has_call || !self.tags.gives_back_markup {
            out.commit(unread);
        }
        is_over.then_some(0)
    }

    /// Ends the open call. A JSON object in place of the parameters is read as them, and other stray words become text.
    fn end_call(&mut self, is_whole: bool, out: &mut ParsedOutput) {
        if self.call.take().is_none() {
            return;
        }
        let mut stray = take(&mut self.stray);
        if let Some(Value::Object(arguments)) = LenientJson::parse(&stray) {
            out.members(&arguments);
            stray.clear();
        }
        out.arguments('}');
        out.end_call(is_whole);
        out.text(stray.trim_end());
    }
}

impl CallReader for TagReader {
    fn push(&mut self, character: char, out: &mut ParsedOutput) -> Option<usize> {
        match replace(&mut self.position, TagPosition::BetweenTags) {
            TagPosition::BetweenTags | TagPosition::Stray if character == '<' => {
                self.position = TagPosition::Tag { text: character.into(), quoted: false };
            }
            TagPosition::BetweenTags if character.is_whitespace() => {}
            TagPosition::BetweenTags | TagPosition::Stray => return self.stray(&character.to_string(), out),
            TagPosition::Tag { mut text, quoted } => {
                if "\n<".contains(character) && self.tags.starts.iter().any(|start| is_begun(&text, start)) {
                    return self.end_broken_tag(&text, character, out);
                }
                text.push(character);
                if !self.tags.starts.iter().any(|start| start.starts_with(&text) || text.starts_with(start)) {
                    text.pop();
                    return self
                        .stray(&text, out)
                        .map(|_| character.len_utf8())
                        .or_else(|| self.push(character, out));
                }
                if character == '>' && !quoted {
                    return self.apply_tag((self.tags.read)(&text), 0, out);
                }
                self.position = TagPosition::Tag { text, quoted: quoted != (character == '"') };
            }
            TagPosition::Value(mut parameter) => {
                out.commit(0);
                let Some(ending) = parameter.push(character, self.tags, out) else {
                    self.position = TagPosition::Value(parameter);
                    return None;
                };
                parameter.close(out);
                return self.replay(&ending, out);
            }
        }
        None
    }

    fn finish(&mut self, out: &mut ParsedOutput) {
        let mut is_whole = true;
        match replace(&mut self.position, TagPosition::BetweenTags) {
            TagPosition::Value(mut parameter) => {
                let held = parameter.scanner.take_held();
                parameter.write(&held, out);
                is_whole = parameter.after_ending.is_some();
                parameter.close(out);
            }
            TagPosition::Tag { text, .. } if !text.starts_with("</") => {
                is_whole = false;
                if self.stray(&text, out).is_some() {
                    return;
                }
            }
            _ => {}
        }
        self.end_call(is_whole, out);
        if self.has_call || !self.tags.gives_back_markup {
            out.commit(0);
        }
    }
}

/// Returns whether `text` has all of a tag's `start`, except perhaps for its `>`.
fn is_begun(text: &str, start: &str) -> bool {
    text.starts_with(start.trim_end_matches('>'))
}

impl OpenParameter {
    fn is_string(&self) -> bool {
        self.types.iter().eq(["string"])
    }

    /// Returns the markup that has ended the value and is still to be read.
    fn push(&mut self, character: char, tags: &Tags, out: &mut ParsedOutput) -> Option<String> {
        if let (Some(mut after), Some(ending)) = (self.after_ending.take(), tags.doubtful_ending) {
            after.push(character);
            let mut starts = tags.starts.iter().filter(|&&start| start != ending);
            if starts.clone().any(|&start| start == after.trim_start()) {
                return Some(after);
            } else if starts.any(|start| start.starts_with(after.trim_start())) {
                self.after_ending = Some(after);
                return None;
            }
            self.write(ending, out);
            return after.chars().find_map(|character| self.push(character, tags, out));
        }
        let mut text = String::new();
        let ending = self.scanner.push(character, &mut text);
        self.write(&text, out);
        if ending.is_some() && ending == tags.doubtful_ending {
            self.scanner.take_held();
            self.after_ending = Some(String::new());
            return None;
        }
        ending.map(String::from)
    }

    fn write(&mut self, mut text: &str, out: &mut ParsedOutput) {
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

    /// Writes the end of the value. Where a string is allowed, text is read as another type only if it is plainly one
    /// that is allowed too.
    fn close(self, out: &mut ParsedOutput) {
        if self.is_string() {
            return out.arguments('"');
        }
        let text = self.text.trim();
        let may_be_string = self.types.contains("string");
        let is_json = text.parse::<Value>().is_ok();
        let is_literal = is_json
            || ["True", "False", "None"].contains(&text)
            || self.is_strict && text.starts_with(['[', '{']);
        let is_clear = is_literal || !(may_be_string || self.types.is_empty());
        let fits = |value: &Value| {
            if may_be_string {
                !value.is_string() && self.types.contains(type_of(value))
            } else {
                is_json || !value.is_string()
            }
        };
        out.arguments(match LenientJson::parse(text).filter(|value| is_clear && fits(value)) {
            Some(_) if is_json => text.into(),
            Some(value) => dumps(&value),
            None => Value::from(self.text.as_str()).to_string(),
        });
    }
}
