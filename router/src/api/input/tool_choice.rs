//! OpenAI's `tool_choice`, and the names and kinds of tools that it can refer to.

use serde::Deserialize;
use utoipa::ToSchema;

use crate::chat::ToolChoice;
use crate::error::{RequestError, brief, invalid};

/// The hosted tools that agents list unasked, whatever the model is. They are left out of the prompt, so the model
/// never calls them.
const HOSTED_BY_DEFAULT: [&str; 4] = ["web_search", "image_generation", "tool_search", "local_shell"];

/// Which tool the model may or must call. Chat completions nest what `/v1/responses` has beside `type`, and both APIs
/// take both shapes.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected auto, none, required, a function by its name, or allowed_tools")]
pub enum OpenAiToolChoice {
    Mode(ToolMode),
    Named(Chosen),
    Nested { allowed_tools: Allowed },
    Allowed(Allowed),
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ToolMode {
    Auto,
    None,
    Required,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
pub enum Chosen {
    Nested { function: Name },
    Flat(Name),
}

#[derive(Deserialize, ToSchema)]
pub struct Name {
    name: String,
    namespace: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
pub enum Listed {
    Function(Chosen),
    Hosted { r#type: String },
}

#[derive(Deserialize, ToSchema)]
pub struct Allowed {
    mode: ToolMode,
    tools: Vec<Listed>,
}

impl OpenAiToolChoice {
    pub fn read(choice: Option<Self>) -> ToolChoice {
        let name = |(Chosen::Nested { function } | Chosen::Flat(function))| {
            qualified(function.namespace.as_deref(), &function.name)
        };
        let listed = |tool| match tool {
            Listed::Function(chosen) => Some(name(chosen)),
            Listed::Hosted { r#type } => Some(r#type).filter(|kind| !is_hosted_by_default(kind)),
        };
        match choice {
            None | Some(Self::Mode(ToolMode::Auto)) => ToolChoice::Auto,
            Some(Self::Mode(ToolMode::None)) => ToolChoice::None,
            Some(Self::Mode(ToolMode::Required)) => ToolChoice::Required,
            Some(Self::Named(chosen)) => ToolChoice::Named(name(chosen)),
            Some(Self::Nested { allowed_tools: allowed } | Self::Allowed(allowed)) => {
                let names =
                    allowed.tools.into_iter().filter_map(listed).filter(|_| allowed.mode != ToolMode::None);
                ToolChoice::Among { names: names.collect(), required: allowed.mode == ToolMode::Required }
            }
        }
    }
}

pub fn is_hosted_by_default(kind: &str) -> bool {
    HOSTED_BY_DEFAULT.iter().any(|hosted| kind.starts_with(hosted))
}

/// Returns the name by which the model calls a tool.
pub fn qualified(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}.{name}"))
}

/// Returns the error for a tool that the server would have to run itself.
pub fn not_a_function(index: usize, kind: &str) -> RequestError {
    invalid(format!("tools[{index}]"), format!("only functions are supported, not {:?}", brief(kind)))
}
