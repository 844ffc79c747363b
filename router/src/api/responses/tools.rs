//! The tools of a `/v1/responses` request. The model sees each as a function with a flat name.

use std::collections::HashMap;
use std::mem::take;

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::api::input::fields::fields;
use crate::api::input::tool_choice::{is_hosted_by_default, qualified};
use crate::chat::{InputFormat, Tool, full_name};
use crate::error::{RequestError, brief, invalid};

#[derive(Deserialize, ToSchema)]
pub struct ResponsesTool {
    r#type: String,
    name: Option<String>,
    description: Option<String>,
    /// The JSON schema of a function's arguments.
    parameters: Option<Value>,
    strict: Option<bool>,
    format: Option<CustomFormat>,
    /// The tools inside a namespace.
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<ResponsesTool>>,
}

/// What the input of a custom tool must be.
#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
enum CustomFormat {
    Text,
    Grammar { syntax: GrammarSyntax, definition: String },
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum GrammarSyntax {
    Lark,
    Regex,
}

/// A tool as the client knows it.
#[derive(Clone)]
pub struct ToolName {
    pub namespace: Option<String>,
    pub name: String,
    pub is_custom: bool,
}

/// The tools that a request offers, in its `tools` or in the items of its conversation.
#[derive(Default)]
pub struct OfferedTools {
    shown: Vec<Value>,
    tools: Vec<Tool>,
    /// The client's name for each tool, by the name that the model uses.
    names: HashMap<String, ToolName>,
    /// The description of each namespace. No template has a place for these, so the model is told them in words.
    pub(super) descriptions: Vec<String>,
}

impl OfferedTools {
    /// Returns the tool that the model has called. The model may have left out the namespace, or made the name up.
    pub fn find(&self, called: &str) -> ToolName {
        full_name(self.names.keys().map(String::as_str), called)
            .map(|name| self.names[name].clone())
            .unwrap_or_else(|| ToolName { namespace: None, name: called.into(), is_custom: false })
    }

    pub(super) fn add(&mut self, tools: Vec<ResponsesTool>, field: &str) -> Result<(), RequestError> {
        self.add_inside(None, tools, field)
    }

    /// Adds the tools that an item of the conversation brings, if it is of such a type.
    pub(super) fn add_from_item(&mut self, item: &Value, field: &str) -> Result<(), RequestError> {
        #[derive(Deserialize)]
        struct More {
            tools: Vec<ResponsesTool>,
        }
        if item["type"] != "additional_tools" && item["type"] != "tool_search_output" {
            return Ok(());
        }
        let More { tools } = fields(item).map_err(|error| invalid(field, error.to_string()))?;
        self.add(tools, &format!("{field}.tools"))
    }

    /// Returns the JSON to show for each tool, and the tools.
    pub(super) fn take_tools(&mut self) -> (Vec<Value>, Vec<Tool>) {
        (take(&mut self.shown), take(&mut self.tools))
    }

    fn add_inside(
        &mut self,
        namespace: Option<&str>,
        tools: Vec<ResponsesTool>,
        field: &str,
    ) -> Result<(), RequestError> {
        for (index, given) in tools.into_iter().enumerate() {
            let field = format!("{field}[{index}]");
            let name = given.name.unwrap_or_default();
            let flat = qualified(namespace, &name);
            let tool = match given.r#type.as_str() {
                "namespace" => {
                    let about = given.description.filter(|text| !text.is_empty());
                    self.descriptions.extend(about.map(|text| format!("The tools in `{flat}`: {text}")));
                    self.add_inside(Some(&flat), given.tools.unwrap_or_default(), &format!("{field}.tools"))?;
                    continue;
                }
                "function" => Tool::function(flat.clone(), given.parameters, given.strict),
                "custom" => Tool::custom(flat.clone(), given.format.and_then(CustomFormat::input_format)),
                kind if is_hosted_by_default(kind) => continue,
                kind => {
                    let problem = format!(
                        "this server runs no tools itself; expected function, custom or namespace, not {:?}",
                        brief(kind)
                    );
                    return Err(invalid(field + ".type", problem));
                }
            };
            let known = ToolName {
                namespace: namespace.map(String::from),
                name,
                is_custom: given.r#type == "custom",
            };
            if self.names.insert(flat, known).is_none() {
                self.shown.push(tool.shown(given.description));
                self.tools.push(tool);
            }
        }
        Ok(())
    }
}

impl CustomFormat {
    fn input_format(self) -> Option<InputFormat> {
        match self {
            Self::Text => None,
            Self::Grammar { syntax: GrammarSyntax::Lark, definition } => Some(InputFormat::Lark(definition)),
            Self::Grammar { syntax: GrammarSyntax::Regex, definition } => {
                Some(InputFormat::Regex(definition))
            }
        }
    }
}
