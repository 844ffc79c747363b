//! Builds a list of llguidance grammars. Each part that is added returns the name to refer to it by.

use serde_json::{Value, json};

const MAX_GRAMMAR_BYTES: usize = 1 << 20;
pub const ANY: &str = "/(?s:.*)/";
/// What may stand between two JSON tokens. Unbounded, a model could write blanks until its tokens ran out.
const JSON_WHITESPACE: &str = r" |\n[ \t]{0,12}";

#[derive(Default)]
pub struct Lark {
    rules: Vec<String>,
    nested: Vec<Value>,
    bytes: usize,
}

impl Lark {
    /// A single lexeme, which is matched exactly and fast.
    pub fn terminal(&mut self, body: &str) -> String {
        self.define("T", "", body)
    }

    /// A lexeme that ends as early as it can.
    pub fn lazy(&mut self, body: &str) -> String {
        self.define("r", "[lazy]", body)
    }

    pub fn rule(&mut self, body: &str) -> String {
        self.define("r", "", body)
    }

    /// JSON that matches `schema`. Unless `exact`, keywords that cannot be enforced are passed over.
    pub fn json(&mut self, schema: Value, exact: bool) -> Result<String, String> {
        let mut schema = if schema.is_object() { schema } else { json!({"allOf": [schema]}) };
        super::schema::adjust(&mut schema)?;
        schema["x-guidance"] = json!({"whitespace_pattern": JSON_WHITESPACE, "lenient": !exact});
        self.nest("json_schema", schema)
    }

    /// A whole Lark grammar, with names of its own.
    pub fn nested(&mut self, source: String) -> Result<String, String> {
        self.nest("lark_grammar", source.into())
    }

    pub fn finish(mut self, start: &str) -> Result<String, String> {
        let main = json!({"lark_grammar": format!("start: {start}\n{}", self.rules.concat())});
        self.count(&main)?;
        self.nested.insert(0, main);
        Ok(json!({"grammars": self.nested}).to_string())
    }

    fn count(&mut self, part: &Value) -> Result<(), String> {
        self.bytes += part.to_string().len();
        if self.bytes > MAX_GRAMMAR_BYTES {
            return Err(format!("its grammar is over the limit of {} MiB", MAX_GRAMMAR_BYTES >> 20));
        }
        Ok(())
    }

    fn define(&mut self, prefix: &str, attribute: &str, body: &str) -> String {
        let name = format!("{prefix}{}", self.rules.len());
        self.rules.push(format!("{name}{attribute}: {body}\n"));
        name
    }

    fn nest(&mut self, kind: &str, grammar: Value) -> Result<String, String> {
        let index = self.nested.iter().position(|known| known[kind] == grammar).unwrap_or(self.nested.len());
        if index == self.nested.len() {
            self.count(&grammar)?;
            self.nested.push(json!({"name": format!("g{index}"), kind: grammar}));
        }
        Ok(format!("@g{index}"))
    }
}

pub fn literal(text: &str) -> String {
    // Lark's strings are JSON's, except that they cannot hold a bare DEL.
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

/// `\d` and `\w` are ASCII, as they are in JSON schemas.
pub fn regex(pattern: &str) -> String {
    match pypto_grammar::regex_to_lark(pattern, "dw") {
        pattern if pattern.is_empty() => literal(""),
        pattern => format!("/{pattern}/"),
    }
}
