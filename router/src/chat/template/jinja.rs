//! The Jinja environment of a chat template, with the filters and functions that transformers gives it.

use std::collections::BTreeMap;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind};
use serde_json::{Map, Value};

use crate::chat::conversation::{Conversation, Ending};
use crate::chat::python;

pub struct JinjaTemplate {
    environment: Environment<'static>,
    special_tokens: Map<String, Value>,
}

impl JinjaTemplate {
    /// Compiles the templates named `default` and `tool_use` among `sources`.
    pub fn new(
        sources: BTreeMap<String, String>,
        special_tokens: Map<String, Value>,
    ) -> Result<Self, String> {
        if !sources.contains_key("default") {
            return Err(
                "the checkpoint has no chat template, in chat_template.jinja or tokenizer_config.json; \
                 --chat-template gives one"
                    .into(),
            );
        }
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.expect("the delimiters are the usual ones"));
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", python::tojson);
        environment.add_filter("string", python::string);
        environment.add_test("iterable", |value: &minijinja::Value| {
            value.kind() != ValueKind::None && value.try_iter().is_ok()
        });
        environment.set_formatter(|out, _, value| Ok(out.write_str(&python::string(value))?));
        environment.add_function("raise_exception", |message: String| -> Result<(), Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
                .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
        });
        for (name, source) in sources.into_iter().filter(|(name, _)| name == "default" || name == "tool_use")
        {
            let added = environment.add_template_owned(name, without_generation_tags(&source));
            added.map_err(|error| format!("the chat template does not compile: {error}"))?;
        }
        Ok(Self { environment, special_tokens })
    }

    /// Returns whether the source of a template holds `text`.
    pub fn mentions(&self, text: &str) -> bool {
        self.environment.templates().any(|(_, template)| template.source().contains(text))
    }

    /// Renders a conversation as it is, without adapting it to the template.
    pub fn render(&self, conversation: Conversation) -> Result<String, Error> {
        let Conversation { messages, tools, ending, variables } = conversation;
        let tools = Some(tools.shown).filter(|tools| !tools.is_empty());
        let for_tools = tools.as_ref().and_then(|_| self.environment.get_template("tool_use").ok());
        let template = for_tools.map_or_else(|| self.environment.get_template("default"), Ok)?;
        let mut context = self.special_tokens.clone();
        context.insert("tools".into(), Value::Null);
        context.insert("documents".into(), Value::Null);
        context.insert("add_generation_prompt".into(), (ending == Ending::NewTurn).into());
        context.extend(variables);
        context.extend(tools.map(|tools| ("tools".into(), tools.into())));
        context.insert("messages".into(), messages.into());
        template.render(Serde(&context))
    }
}

/// Replaces each `{% generation %}` with `with`. That tag marks text for training and renders as its body, as `with`
/// does.
fn without_generation_tags(source: &str) -> String {
    let mut tags = source.split("{%").map(String::from).collect::<Vec<_>>();
    for tag in tags.iter_mut().skip(1) {
        let name = tag.split_once("%}").map(|(name, _)| name.trim_matches(['-', '+']).trim());
        if matches!(name, Some("generation" | "endgeneration")) {
            *tag = tag.replacen("generation", "with", 1);
        }
    }
    tags.join("{%")
}
