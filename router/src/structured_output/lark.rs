//! Builds a list of llguidance grammars. Each part that is added returns the name to refer to it by.

use std::collections::HashMap;

use serde_json::{Value, json};

const MAX_GRAMMAR_BYTES: usize = 1 << 20;
pub const ANY: &str = "/(?s:.*)/";
/// The blanks that may stand between two JSON tokens. Without a limit, a model could write blanks until its tokens ran
/// out.
pub const JSON_WHITESPACE: &str = r" |\n[ \t]{0,12}";

#[derive(Default)]
pub struct Lark {
    /// The rules and terminals so far, each on a line of its own.
    definitions: String,
    names: usize,
    nested: Vec<Value>,
    /// The name of each part that has been added, by its text, so that equal parts are compiled once.
    known: HashMap<String, String>,
    nested_bytes: usize,
}

impl Lark {
    /// Adds a single lexeme, which is matched exactly and fast.
    pub fn terminal(&mut self, body: &str) -> String {
        self.add("T", "", body)
    }

    /// Adds a lexeme that ends as early as it can.
    pub fn lazy(&mut self, body: &str) -> String {
        self.add("r", "[lazy]", body)
    }

    pub fn rule(&mut self, body: &str) -> String {
        self.add("r", "", body)
    }

    /// Returns the name of a rule that is defined later, so that it can refer to itself.
    pub fn declare(&mut self) -> String {
        self.name("r")
    }

    pub fn define(&mut self, head: &str, body: &str) {
        self.definitions += &format!("{head}: {body}\n");
    }

    /// Adds JSON that matches `schema`. Unless `exact`, keywords that cannot be enforced are passed over.
    pub fn json(&mut self, schema: Value, exact: bool) -> Result<String, String> {
        let mut schema = if schema.is_object() { schema } else { json!({"allOf": [schema]}) };
        schema["x-guidance"] = json!({"whitespace_pattern": JSON_WHITESPACE, "lenient": !exact});
        self.nest("json_schema", schema)
    }

    /// Adds a whole Lark grammar, with names of its own.
    pub fn nested(&mut self, source: String) -> Result<String, String> {
        self.nest("lark_grammar", source.into())
    }

    pub fn finish(mut self, start: &str) -> Result<String, String> {
        self.define("start", start);
        self.check_size()?;
        self.nested.insert(0, json!({"lark_grammar": self.definitions}));
        Ok(json!({"grammars": self.nested}).to_string())
    }

    pub fn check_size(&self) -> Result<(), String> {
        if self.definitions.len() + self.nested_bytes > MAX_GRAMMAR_BYTES {
            return Err(format!("its grammar is over the limit of {} MiB", MAX_GRAMMAR_BYTES >> 20));
        }
        Ok(())
    }

    fn name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    fn add(&mut self, prefix: &str, attribute: &str, body: &str) -> String {
        let text = format!("{prefix}{attribute}: {body}");
        if let Some(name) = self.known.get(&text) {
            return name.clone();
        }
        let name = self.name(prefix);
        self.define(&format!("{name}{attribute}"), body);
        self.known.insert(text, name.clone());
        name
    }

    fn nest(&mut self, kind: &str, grammar: Value) -> Result<String, String> {
        let text = grammar.to_string();
        if !self.known.contains_key(&text) {
            self.nested_bytes += text.len();
            self.check_size()?;
            let name = self.name("g");
            self.nested.push(json!({"name": name, kind: grammar}));
            self.known.insert(text.clone(), format!("@{name}"));
        }
        Ok(self.known[&text].clone())
    }
}

pub fn literal(text: &str) -> String {
    // Lark's strings are JSON's, except that they cannot hold a bare DEL.
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

/// Returns the terminal of a regular expression, in which `\d` and `\w` are ASCII, as they are in JSON schemas.
pub fn regex(pattern: &str) -> String {
    match pypto_common::grammar::regex_to_lark(pattern, "dw") {
        pattern if pattern.is_empty() => literal(""),
        pattern => format!("/{pattern}/"),
    }
}
