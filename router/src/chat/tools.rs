//! The functions that a request offers, and what it demands of their calls.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::error::{RequestError, brief, invalid};
use crate::structured_output::{MAX_TEXT_BYTES, parts};

const MAX_TOOLS: usize = 1024;
const MAX_NAME_BYTES: usize = 256;

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// The JSON schema of the tool's arguments, or null.
    pub parameters: Value,
    pub strict: bool,
    /// The grammar or pattern that the input of a custom tool must match.
    pub format: Option<InputFormat>,
}

#[derive(Clone, Debug)]
pub enum InputFormat {
    Lark(String),
    Regex(String),
}

pub enum ToolChoice {
    Auto,
    None,
    Required,
    Named(String),
    Among { names: Vec<String>, required: bool },
}

#[derive(Clone, Default)]
pub struct Tools {
    /// The tools that the prompt lists, in the shape of OpenAI's chat API.
    pub shown: Vec<Value>,
    pub callable: Arc<[Tool]>,
    pub required: bool,
    /// The answer ends after this many calls.
    pub max_calls: Option<usize>,
}

impl Tools {
    /// Checks `tools`, and applies the request's tool choice. `shown` holds the JSON of each tool.
    pub fn new(
        shown: Vec<Value>,
        mut tools: Vec<Tool>,
        choice: ToolChoice,
        parallel: bool,
    ) -> Result<Self, RequestError> {
        if tools.len() > MAX_TOOLS {
            return Err(invalid("tools", format!("expected at most {MAX_TOOLS}")));
        }
        tools.iter().enumerate().try_for_each(|(index, tool)| tool.check(index))?;
        let (names, required, parallel) = match choice {
            ToolChoice::None => return Ok(Self::default()),
            ToolChoice::Auto => (None, false, parallel),
            ToolChoice::Required => (None, true, parallel),
            ToolChoice::Named(name) => (Some(vec![name]), true, false),
            ToolChoice::Among { names, required } => (Some(names), required, parallel),
        };
        if let Some(names) = names {
            let known = |name: &String| {
                let full = full_name(tools.iter().map(|tool| tool.name.as_str()), name).map(String::from);
                full.ok_or_else(|| {
                    invalid("tool_choice", format!("{:?} is not among the tools", brief(name)))
                })
            };
            let names = names.iter().map(known).collect::<Result<HashSet<_>, _>>()?;
            tools.retain(|tool| names.contains(&tool.name));
        }
        if required && tools.is_empty() {
            return Err(invalid("tool_choice", "it requires a call, but there are no tools"));
        }
        Ok(Self { shown, callable: tools.into(), required, max_calls: (!parallel).then_some(1) })
    }

    /// Applies `max_tool_calls`.
    pub fn at_most(self, calls: Option<usize>) -> Result<Self, RequestError> {
        match calls {
            Some(0) if self.required => {
                Err(invalid("max_tool_calls", "it is 0, but tool_choice requires a call"))
            }
            Some(0) => Ok(Self::default()),
            _ => Ok(Self { max_calls: self.max_calls.or(calls), ..self }),
        }
    }

    /// Returns whether the model's calls must be constrained by a grammar.
    pub fn need_a_grammar(&self) -> bool {
        let restricted = (1..self.shown.len()).contains(&self.callable.len());
        self.required || restricted || self.callable.iter().any(|tool| tool.strict)
    }
}

/// Returns the one of `names` that is `name`, or else the only one that is `name` inside a namespace.
pub fn full_name<'a>(names: impl Iterator<Item = &'a str> + Clone, name: &str) -> Option<&'a str> {
    let mut inside = names.clone().filter(|full| full.strip_suffix(name).is_some_and(|it| it.ends_with('.')));
    names.into_iter().find(|full| *full == name).or_else(|| inside.next().filter(|_| inside.next().is_none()))
}

/// Returns the tool that a model means by `name`. Models often leave out the namespace of a name such as `files.read`.
pub fn find_tool<'a>(tools: &'a [Tool], name: &str) -> Option<&'a Tool> {
    let name = full_name(tools.iter().map(|tool| tool.name.as_str()), name)?;
    tools.iter().find(|tool| tool.name == name)
}

impl Tool {
    /// The one parameter of a custom tool. Models are trained on functions, so a custom tool is offered as a function.
    pub const INPUT: &str = "input";

    pub fn function(name: String, parameters: Option<Value>, strict: Option<bool>) -> Self {
        Self { name, parameters: parameters.unwrap_or_default(), strict: strict == Some(true), format: None }
    }

    /// Returns a tool that takes free text.
    pub fn custom(name: String, format: Option<InputFormat>) -> Self {
        let description = match &format {
            None => "The tool's whole input, as plain text.".into(),
            Some(InputFormat::Lark(grammar)) => format!("Text that matches this Lark grammar:\n{grammar}"),
            Some(InputFormat::Regex(pattern)) => {
                format!("Text that matches this regular expression: {pattern}")
            }
        };
        let input = json!({"type": "string", "description": description});
        let parameters =
            json!({"type": "object", "properties": {Self::INPUT: input}, "required": [Self::INPUT]});
        Self { name, parameters, strict: format.is_some(), format }
    }

    /// Returns the names of the tool's parameters, in the schema's order.
    pub(super) fn parameter_names(&self) -> impl Iterator<Item = &String> {
        self.properties().as_object().into_iter().flat_map(Map::keys)
    }

    pub(super) fn properties(&self) -> &Value {
        &parts::resolve(&self.parameters, &self.parameters)["properties"]
    }

    /// Returns the schema of an argument, whether or not it is listed.
    pub(super) fn parameter(&self, name: &str) -> &Value {
        parts::property(parts::resolve(&self.parameters, &self.parameters), name)
    }

    /// Returns the JSON to show for a tool that came through another API than chat.
    pub fn shown(&self, description: Option<String>) -> Value {
        let mut function =
            json!({"name": self.name, "description": description, "parameters": self.parameters});
        function.as_object_mut().expect("it is one").retain(|_, value| !value.is_null());
        json!({"type": "function", "function": function})
    }

    fn check(&self, index: usize) -> Result<(), RequestError> {
        // Prompts put the name between quotes, without escapes.
        let breaks_out = |character: char| character.is_control() || "\"\\".contains(character);
        let problem = if !(1..=MAX_NAME_BYTES).contains(&self.name.len()) || self.name.contains(breaks_out) {
            format!("expected a name of 1 to {MAX_NAME_BYTES} bytes, without quotes or control characters")
        } else if !self.parameters.is_object() && !self.parameters.is_null() {
            "expected a JSON schema object for its parameters".into()
        } else if let Some(InputFormat::Lark(text) | InputFormat::Regex(text)) = &self.format
            && text.len() > MAX_TEXT_BYTES
        {
            format!("its grammar is over the limit of {} KiB", MAX_TEXT_BYTES >> 10)
        } else {
            return Ok(());
        };
        Err(invalid(format!("tools[{index}]"), problem))
    }
}
