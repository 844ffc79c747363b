//! Reads calls that are JSON objects with a name and arguments.
//!
//! An object counts as a call once its name is known and its arguments have begun, and from there they are
//! passed on as they come. An object in any other shape is looked at when it has ended.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::lenient_json::{End, LenientJson};
use super::{Reader, find};
use crate::chat::conversation::Conversation;
use crate::chat::parser::Output;
use crate::chat::python::dumps;
use crate::chat::tools::Tool;

const ARGUMENT_KEYS: [&str; 4] = ["arguments", "parameters", "args", "input"];
/// Models copy these from the shape in which tools and calls are shown to them.
const IDLE_KEYS: [&str; 2] = ["id", "type"];
/// By this length, an object has shown whether it starts with the name of a tool.
const MAX_HEAD_BYTES: usize = 512;

pub struct JsonReader {
    tools: Arc<[Tool]>,
    openings: &'static [&'static str],
    closings: &'static [&'static str],
    /// No marker has come, so an object may just as well be part of the text.
    is_unmarked: bool,
    has_call: bool,
    /// What may be the start of a marker.
    word: String,
    object: Option<Object>,
}

#[derive(Default)]
struct Object {
    json: LenientJson,
    /// The object so far as valid JSON, without the arguments that have been passed on.
    text: String,
    phase: Phase,
}

#[derive(Default)]
enum Phase {
    #[default]
    Head,
    /// A value has begun that is not the arguments, so the object is read to its end.
    Other,
    Arguments(LenientJson),
    Tail,
}

impl JsonReader {
    pub fn new(
        tools: Arc<[Tool]>,
        openings: &'static [&'static str],
        closings: &'static [&'static str],
    ) -> Self {
        Self {
            tools,
            openings,
            closings,
            is_unmarked: false,
            has_call: false,
            word: String::new(),
            object: None,
        }
    }

    pub fn unmarked_if(self, is_unmarked: bool) -> Self {
        Self { is_unmarked, ..self }
    }

    /// Between objects, models write separators, stray brackets, the brackets of a list and code fences.
    fn between_objects(&mut self, character: char, out: &mut Output) -> Option<usize> {
        match character {
            _ if !self.word.is_empty() => {}
            '{' => {
                self.object = Some(Object::default());
                return self.push(character, out);
            }
            '}' | ']' if self.has_call => {
                out.settle();
                return None;
            }
            _ if character.is_whitespace() || ",;".contains(character) => return None,
            '[' | '`' if !self.is_unmarked => return None,
            _ => {}
        }
        self.word.push(character);
        let word = self.word.as_str();
        if self.closings.contains(&word) {
            if self.has_call {
                out.settle();
            }
            return Some(0);
        }
        if self.openings.contains(&word) || word == "json" {
            self.word.clear();
            return None;
        }
        let mut known = self.openings.iter().chain(self.closings).chain(&["json"]);
        (!known.any(|marker| marker.starts_with(word))).then_some(word.len())
    }

    /// Whether an object that has no marker before it can still be a call. `start` is its text so far.
    fn may_be_call(&self, start: &str) -> bool {
        let start = start.replace(char::is_whitespace, "");
        let agrees = |head: String| head.starts_with(&start) || start.starts_with(&head);
        self.tools.iter().any(|tool| {
            let name = format!(r#""name":"{}""#, tool.name.replace(char::is_whitespace, ""));
            agrees(format!("{{{name}")) || agrees(format!(r#"{{"type":"function",{name}"#))
        })
    }

    /// Returns whether the object was a call.
    fn end_object(&mut self, Object { text, phase, .. }: Object, is_whole: bool, out: &mut Output) -> bool {
        let object: Map<_, _> = serde_json::from_str(&text).unwrap_or_default();
        if matches!(phase, Phase::Tail) {
            // Whatever else follows the arguments is shown as text.
            let mut later = object.keys().skip_while(|key| !ARGUMENT_KEYS.contains(&key.as_str())).skip(1);
            if later.all(|key| IDLE_KEYS.contains(&key.as_str())) {
                out.settle()
            } else {
                out.release()
            }
            return true;
        }
        let Some((name, arguments)) = self.whole_call(object) else { return false };
        out.begin_call(name);
        out.arguments(&dumps(&arguments)[1..]);
        out.end_call(is_whole);
        self.has_call = true;
        true
    }

    /// Reads a call whose arguments are missing, come before the name, stand beside it or are inside a string.
    fn whole_call(&self, mut call: Map<String, Value>) -> Option<(String, Value)> {
        if let Some(Value::Object(inner)) = call.get("function") {
            call = inner.clone();
        }
        let name = call.shift_remove("name").or_else(|| call.shift_remove("function"))?;
        let name = name.as_str().filter(|name| !name.is_empty())?.to_owned();
        let parameters: Vec<_> =
            find(&self.tools, &name).into_iter().flat_map(Tool::parameter_names).collect();
        let is_parameter = |key: &str| parameters.iter().any(|parameter| *parameter == key);
        let wrapper = ARGUMENT_KEYS
            .into_iter()
            .find(|key| call.get(*key).is_some_and(|value| value.is_object() || !is_parameter(key)));
        let arguments = match (wrapper.map(|key| Conversation::arguments(call[key].clone())), &parameters[..])
        {
            (Some(arguments), _) if arguments.is_object() => arguments,
            (Some(value), [only]) => json!({*only: value}),
            (Some(_), _) => return None,
            (None, _) => call
                .into_iter()
                .filter(|(key, _)| is_parameter(key) || !IDLE_KEYS.contains(&key.as_str()))
                .collect(),
        };
        Some((name, arguments))
    }
}

impl Reader for JsonReader {
    fn push(&mut self, character: char, out: &mut Output) -> Option<usize> {
        let Some(mut object) = self.object.take() else { return self.between_objects(character, out) };
        let end = object.push(character, out);
        if matches!(object.phase, Phase::Arguments(_) | Phase::Tail) {
            self.has_call = true;
        } else if self.is_unmarked && object.text.len() <= MAX_HEAD_BYTES && !self.may_be_call(&object.text) {
            return Some(character.len_utf8());
        }
        let Some(end) = end else {
            self.object = Some(object);
            return None;
        };
        let unread = if end == End::Before { character.len_utf8() } else { 0 };
        out.unhold(unread);
        let is_call = self.end_object(object, true, out);
        if end == End::Before {
            out.hold(character);
        }
        match is_call {
            true if end == End::Before => self.between_objects(character, out),
            true => None,
            false => Some(unread),
        }
    }

    fn finish(&mut self, out: &mut Output) {
        let Some(mut object) = self.object.take() else {
            if self.has_call && (self.word.is_empty() || self.word.starts_with('<')) {
                out.settle();
            }
            return;
        };
        object.end_arguments(out);
        let is_whole = object.json.finish(&mut object.text);
        if is_whole || !self.is_unmarked {
            self.end_object(object, is_whole, out);
        }
    }
}

impl Object {
    fn push(&mut self, character: char, out: &mut Output) -> Option<End> {
        if let Phase::Arguments(arguments) = &mut self.phase {
            let mut written = String::new();
            let end = arguments.push(character, &mut written);
            out.arguments(written);
            let end = end?;
            self.end_arguments(out);
            if end == End::Here {
                return None;
            }
            out.hold(character);
        }
        // The model has left the object open, and begins the next.
        if matches!(self.phase, Phase::Tail) && character == '{' && self.json.expects_key() {
            self.json.finish(&mut self.text);
            return Some(End::Before);
        }
        let end = self.json.push(character, &mut self.text);
        if matches!(self.phase, Phase::Head) && self.json.depth() == 2 {
            self.phase = Phase::Other;
            if let Some(name) = name_before_arguments(&self.text) {
                out.begin_call(name);
                let mut arguments = LenientJson::default();
                arguments.push('{', &mut String::new());
                self.phase = Phase::Arguments(arguments);
            }
        }
        end
    }

    fn end_arguments(&mut self, out: &mut Output) {
        if let Phase::Arguments(arguments) = &mut self.phase {
            let mut written = String::new();
            let is_whole = arguments.finish(&mut written);
            out.arguments(written);
            out.end_call(is_whole);
            self.json.push('}', &mut self.text);
            self.phase = Phase::Tail;
        }
    }
}

/// `start` ends with the first bracket of some value.
fn name_before_arguments(start: &str) -> Option<String> {
    let call: Map<_, _> = serde_json::from_str(&format!("{start}}}}}")).ok()?;
    call.keys().next_back().filter(|key| ARGUMENT_KEYS.contains(&key.as_str()))?;
    call.get("name")?.as_str().filter(|name| !name.is_empty()).map(String::from)
}
