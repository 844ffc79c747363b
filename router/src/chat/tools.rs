//! The functions that a request offers, and what it demands of their calls.

use serde_json::{Value, json};

use crate::error::{RequestError, brief, invalid};

const MAX_TOOLS: usize = 1024;
const MAX_NAME_BYTES: usize = 256;

#[derive(Clone)]
pub struct Tool {
    pub name: String,
    /// The JSON schema of its arguments, or null.
    pub parameters: Value,
    pub strict: bool,
}

pub enum ToolChoice {
    Auto,
    None,
    Required,
    Named(String),
    Among { names: Vec<String>, required: bool },
}

#[derive(Default)]
pub struct Tools {
    /// What the prompt lists, in the shape of OpenAI's chat API.
    pub shown: Vec<Value>,
    pub callable: Vec<Tool>,
    pub required: bool,
    pub parallel: bool,
}

impl Tools {
    /// `shown` holds the JSON of each of `tools`.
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
            if let Some(unknown) = names.iter().find(|&name| tools.iter().all(|tool| tool.name != *name)) {
                return Err(invalid("tool_choice", format!("{:?} is not among the tools", brief(unknown))));
            }
            tools.retain(|tool| names.contains(&tool.name));
        }
        if required && tools.is_empty() {
            return Err(invalid("tool_choice", "it requires a call, but there are no tools"));
        }
        Ok(Self { shown, callable: tools, required, parallel })
    }

    /// Whether the model cannot be left to write what it likes.
    pub fn need_a_grammar(&self) -> bool {
        let restricted = (1..self.shown.len()).contains(&self.callable.len());
        self.required || restricted || self.callable.iter().any(|tool| tool.strict)
    }
}

impl Tool {
    /// The JSON to show for a tool that came through another API than chat.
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
        } else {
            return Ok(());
        };
        Err(invalid(format!("tools[{index}]"), problem))
    }
}
