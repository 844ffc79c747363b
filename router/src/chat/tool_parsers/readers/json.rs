//! Reads calls that are JSON objects with a name and arguments.
//!
//! An object counts as a call once its name is known and its arguments have begun, and from there they are
//! passed on as they come. An object in any other shape is looked at when it has ended.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::CallReader;
use super::lenient_json::{LenientJson, ValueEnd};
use crate::chat::conversation::Conversation;
use crate::chat::output::ParsedOutput;
use crate::chat::python::dumps;
use crate::chat::tools::{Tool, find_tool};

const ARGUMENT_KEYS: [&str; 4] = ["arguments", "parameters", "args", "input"];
/// The keys that mean nothing in a call, which models copy from the shape in which tools and calls are shown to them.
const IDLE_KEYS: [&str; 2] = ["id", "type"];

pub struct JsonReader {
    tools: Arc<[Tool]>,
    openings: &'static [&'static str],
    closings: &'static [&'static str],
    /// Whether no marker has come, so that an object may just as well be part of the text.
    is_unmarked: bool,
    has_call: bool,
    /// How many backticks have come before the first call and have not been matched after it.
    backticks: usize,
    /// The text that may be the start of a marker.
    word: String,
    object: Option<CallObject>,
}

#[derive(Default)]
struct CallObject {
    json: LenientJson,
    /// The object so far as valid JSON, without the arguments that have been passed on.
    text: String,
    /// The arguments that have been passed on. Their last bracket waits, since more may follow beside them.
    arguments: String,
    phase: ObjectPhase,
}

#[derive(Default)]
enum ObjectPhase {
    #[default]
    Head,
    /// A value has begun that is not the arguments, so the object is read to its end.
    Other,
    Arguments(LenientJson),
    /// The arguments have ended, and `text` has come after them.
    Tail {
        text: String,
        is_whole: bool,
    },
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
            backticks: 0,
            word: String::new(),
            object: None,
        }
    }

    pub fn unmarked(self) -> Self {
        Self { is_unmarked: true, ..self }
    }

    /// Reads a character between objects, where models write separators, stray brackets, the brackets of a list and
    /// code fences.
    fn between_objects(&mut self, character: char, out: &mut ParsedOutput) -> Option<usize> {
        match character {
            _ if !self.word.is_empty() => {}
            _ if self.closings.iter().any(|closing| closing.starts_with(character)) => {}
            '{' => {
                self.object = Some(CallObject::default());
                return self.push(character, out);
            }
            '}' | ']' if self.has_call => {
                out.commit(0);
                return None;
            }
            '`' if !self.has_call => {
                self.backticks += 1;
                return None;
            }
            '`' if self.backticks > 0 => {
                self.backticks -= 1;
                out.commit(0);
                return None;
            }
            _ if character.is_whitespace() || ",;[`".contains(character) => return None,
            _ => {}
        }
        self.word.push(character);
        let word = self.word.as_str();
        if self.closings.contains(&word) {
            if self.has_call {
                out.commit(0);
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

    /// Ends an object, and returns whether it was a call.
    fn end_object(&mut self, mut object: CallObject, out: &mut ParsedOutput) -> bool {
        object.end_arguments(out);
        let is_whole = object.json.finish(&mut object.text);
        let call: Map<_, _> = serde_json::from_str(&object.text).unwrap_or_default();
        if let ObjectPhase::Tail { text, is_whole } = object.phase {
            let is_all_read = self.close_arguments(&call, &object.arguments, out);
            // Text that is stuck to the bracket shows that the bracket was part of a string.
            let was_cut = text.starts_with(|first: char| !first.is_whitespace() && !",;}]".contains(first));
            out.end_call(is_whole && !was_cut);
            out.text(if is_all_read { "" } else { &text });
            return true;
        }
        let Some((name, arguments)) = self.whole_call(call).filter(|_| is_whole || !self.is_unmarked) else {
            return false;
        };
        out.begin_call(name);
        out.arguments(&dumps(&arguments)[1..]);
        out.end_call(is_whole);
        self.has_call = true;
        true
    }

    /// Adds the parameters that stand beside the `written` arguments. Returns false if anything else follows those.
    fn close_arguments(&self, call: &Map<String, Value>, written: &str, out: &mut ParsedOutput) -> bool {
        let mut arguments: Map<_, _> = serde_json::from_str(&format!("{{{written}}}")).unwrap_or_default();
        let tool = name_of(call).and_then(|name| find_tool(&self.tools, name));
        let mut is_after = false;
        let mut is_all_read = true;
        for (key, value) in call {
            if !is_after && ARGUMENT_KEYS.contains(&key.as_str()) && value.is_object() {
                is_after = true;
            } else if tool.is_some_and(|tool| is_misplaced(key, tool)) && !arguments.contains_key(key) {
                let separator = if arguments.is_empty() { "" } else { ", " };
                out.arguments(format!("{separator}{}: {}", Value::from(key.as_str()), dumps(value)));
                arguments.insert(key.clone(), Value::Null);
            } else {
                is_all_read &= !is_after || IDLE_KEYS.contains(&key.as_str());
            }
        }
        out.arguments('}');
        is_all_read
    }

    /// Reads a call whose arguments are missing, come before the name, stand beside it or are inside a string.
    fn whole_call(&self, mut call: Map<String, Value>) -> Option<(String, Value)> {
        if let Some(Value::Object(inner)) = call.get("function") {
            call = inner.clone();
        }
        let name = name_of(&call)?.to_owned();
        call.shift_remove("name").or_else(|| call.shift_remove("function"));
        let tool = find_tool(&self.tools, &name);
        let parameters: Vec<_> = tool.into_iter().flat_map(Tool::parameter_names).collect();
        let is_parameter = |key: &str| parameters.iter().any(|parameter| *parameter == key);
        let wrapper = ARGUMENT_KEYS
            .into_iter()
            .find(|key| call.get(*key).is_some_and(|value| value.is_object() || !is_parameter(key)));
        let wrapped = wrapper.and_then(|key| call.shift_remove(key)).map(Conversation::arguments);
        let is_bare = call.keys().all(|key| IDLE_KEYS.contains(&key.as_str()));
        if self.is_unmarked && !(tool.is_some() && is_bare) {
            return None;
        }
        let mut arguments = match (wrapped, &parameters[..]) {
            (Some(Value::Object(arguments)), _) => arguments,
            (Some(value), [only]) => Map::from_iter([((*only).clone(), value)]),
            (Some(_), _) => return None,
            (None, _) => {
                call.retain(|key, _| is_parameter(key) || !IDLE_KEYS.contains(&key.as_str()));
                return Some((name, call.into()));
            }
        };
        for (key, value) in
            call.into_iter().filter(|(key, _)| tool.is_some_and(|tool| is_misplaced(key, tool)))
        {
            arguments.entry(key).or_insert(value);
        }
        Some((name, arguments.into()))
    }
}

impl CallReader for JsonReader {
    fn push(&mut self, character: char, out: &mut ParsedOutput) -> Option<usize> {
        let Some(mut object) = self.object.take() else { return self.between_objects(character, out) };
        let end = object.push(character, out);
        if matches!(object.phase, ObjectPhase::Head) && object.json.depth() == 2 {
            object.phase = ObjectPhase::Other;
            let name = name_before_arguments(&object.text);
            if let Some(name) =
                name.filter(|name| !self.is_unmarked || find_tool(&self.tools, name).is_some())
            {
                out.begin_call(name);
                out.commit(0);
                let mut arguments = LenientJson::default();
                arguments.push('{', &mut String::new());
                object.phase = ObjectPhase::Arguments(arguments);
                self.has_call = true;
            }
        }
        let Some(end) = end else {
            self.object = Some(object);
            return None;
        };
        let unread = if end == ValueEnd::Before { character.len_utf8() } else { 0 };
        if !self.end_object(object, out) {
            return Some(unread);
        }
        out.commit(unread);
        if end == ValueEnd::Before { self.between_objects(character, out) } else { None }
    }

    fn finish(&mut self, out: &mut ParsedOutput) {
        let is_read = match self.object.take() {
            Some(object) => self.end_object(object, out),
            None => self.has_call && (self.word.is_empty() || self.word.starts_with('<')),
        };
        if is_read {
            out.commit(0);
        }
    }
}

impl CallObject {
    fn push(&mut self, character: char, out: &mut ParsedOutput) -> Option<ValueEnd> {
        if let ObjectPhase::Arguments(arguments) = &mut self.phase {
            let mut written = String::new();
            let end = arguments.push(character, &mut written);
            self.pass_on(&written, end.is_some(), out);
            out.commit(if end == Some(ValueEnd::Before) { character.len_utf8() } else { 0 });
            let end = end?;
            self.end_arguments(out);
            if end == ValueEnd::Here {
                return None;
            }
        }
        let ObjectPhase::Tail { text, .. } = &mut self.phase else {
            return self.json.push(character, &mut self.text);
        };
        // The model has left the object open, and begins the next.
        if character == '{' && self.json.expects_key() {
            return Some(ValueEnd::Before);
        }
        let end = self.json.push(character, &mut self.text);
        text.extend((end != Some(ValueEnd::Before)).then_some(character));
        end
    }

    fn pass_on(&mut self, written: &str, is_last: bool, out: &mut ParsedOutput) {
        let written = written.strip_suffix('}').filter(|_| is_last).unwrap_or(written);
        self.arguments += written;
        out.arguments(written);
    }

    fn end_arguments(&mut self, out: &mut ParsedOutput) {
        if let ObjectPhase::Arguments(arguments) = &mut self.phase {
            let mut written = String::new();
            let is_whole = arguments.finish(&mut written);
            self.pass_on(&written, true, out);
            self.json.push('}', &mut self.text);
            self.phase = ObjectPhase::Tail { text: String::new(), is_whole };
        }
    }
}

fn name_of(call: &Map<String, Value>) -> Option<&str> {
    call.get("name").or(call.get("function"))?.as_str().filter(|name| !name.is_empty())
}

/// Returns whether a key that stands beside the arguments is one of them.
fn is_misplaced(key: &str, tool: &Tool) -> bool {
    !["name", "function"].contains(&key) && !IDLE_KEYS.contains(&key) && tool.properties().get(key).is_some()
}

/// Returns the call's name, if `start` has one and ends with the first bracket of the arguments.
fn name_before_arguments(start: &str) -> Option<String> {
    let call: Map<_, _> = serde_json::from_str(&format!("{start}}}}}")).ok()?;
    call.keys().next_back().filter(|key| ARGUMENT_KEYS.contains(&key.as_str()))?;
    name_of(&call).map(String::from)
}
