//! What each syntax writes its grammar from: the tools, and the schema that each is held to.

use serde_json::{Value, json};

use crate::chat::tools::{InputFormat, Tool};
use crate::structured_output::lark::Lark;
use crate::structured_output::parts::{declared_types, demands_only, required};
use crate::structured_output::{Rules, Schema};

/// The blanks that may stand between two tags.
pub const SPACE: &str = r"/[ \n]{0,2}/";

/// A tool, with the schema that the grammar constrains its arguments to.
pub struct ConstrainedTool {
    pub name: String,
    schema: Schema,
}

impl ConstrainedTool {
    /// Constrains a tool to its own schema. Arguments are an object, and a function takes only those that it lists,
    /// unless its schema says otherwise.
    pub fn new(tool: &Tool) -> Result<Self, String> {
        let mut root =
            if tool.parameters.is_null() { json!({"properties": {}}) } else { tool.parameters.clone() };
        if root.get("type").is_some() && !declared_types(&root).contains(&"object") {
            return Err("its parameters are not an object".into());
        }
        root["type"] = "object".into();
        let lists_all = root["properties"].is_object()
            && required(&root).all(|name| root["properties"].get(name).is_some())
            && demands_only(&root, &["type", "properties", "required"]);
        if lists_all {
            root["additionalProperties"] = false.into();
        }
        if let Some(InputFormat::Regex(pattern)) = &tool.format {
            root["properties"][Tool::INPUT]["pattern"] = Value::from(format!("^(?:{pattern})$"));
        }
        let schema = match (Schema::new(root, tool.strict)?, &tool.format) {
            (schema, Some(InputFormat::Lark(grammar))) => schema.with_text_grammar(grammar.clone()),
            (schema, _) => schema,
        };
        Ok(Self { name: tool.name.clone(), schema })
    }

    /// Returns the tool with any arguments allowed.
    pub fn unconstrained(tool: &Tool) -> Self {
        Self {
            name: tool.name.clone(),
            schema: Schema::new(json!({"type": "object"}), true).expect("it is plain"),
        }
    }

    pub fn rules<'a>(&'a self, lark: &'a mut Lark) -> Rules<'a> {
        Rules::new(lark, &self.schema)
    }
}

/// One way in which calls can start, by the names of its terminal and its rule.
pub struct CallStart {
    pub trigger: String,
    pub rest: String,
}

pub struct CallGrammar<'a> {
    pub lark: &'a mut Lark,
    pub tools: &'a [ConstrainedTool],
    /// Whether there may be more calls than one.
    pub several: bool,
}

impl CallGrammar<'_> {
    /// Adds a way for calls to start. Text is free up to the first match of the terminal `trigger`, and the rule `rest`
    /// holds from there.
    pub fn start(&mut self, trigger: &str, rest: &str) -> CallStart {
        CallStart { trigger: self.lark.terminal(trigger), rest: self.lark.rule(rest) }
    }

    /// Returns the rule for a call of any of the tools.
    pub fn any_call(
        &mut self,
        mut call: impl FnMut(&mut Lark, &ConstrainedTool) -> Result<String, String>,
    ) -> Result<String, String> {
        let calls = self.tools.iter().map(|tool| call(self.lark, tool)).collect::<Result<Vec<_>, _>>()?;
        Ok(self.lark.rule(&calls.join(" | ")))
    }

    /// Returns the rule for any number of `further` calls, if several are allowed.
    pub fn more(&self, further: &str) -> String {
        if self.several { format!("({further})*") } else { String::new() }
    }
}
