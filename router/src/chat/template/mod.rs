//! A checkpoint's Jinja chat template, rendered as transformers renders it.

mod abilities;
mod adapt;

use std::collections::BTreeMap;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind};
use serde_json::{Map, Value};

use self::abilities::Abilities;
use super::calls::CallSyntax;
use super::conversation::{Conversation, Ending};
use super::python;
use crate::error::{RequestError, brief, invalid};

/// Marks where a continued message ends. Its last space shows whether the template trims.
const CUT: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

pub struct ChatTemplate {
    environment: Environment<'static>,
    special_tokens: Map<String, Value>,
    /// What it can show without tools, and with them.
    abilities: [Abilities; 2],
}

impl ChatTemplate {
    /// `sources` are by name: `default`, and perhaps `tool_use`. An error says why chat cannot work.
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
        let mut template = Self { environment, special_tokens, abilities: Default::default() };
        template.abilities = [false, true].map(|with_tools| Abilities::probe(&template, with_tools));
        Ok(template)
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.environment.templates().any(|(_, template)| template.source().contains(text))
    }

    /// `syntax` is the one in which to write the tools and calls that the template cannot show.
    pub fn render(
        &self,
        mut conversation: Conversation,
        syntax: &CallSyntax,
    ) -> Result<String, RequestError> {
        for (index, message) in conversation.messages.iter_mut().enumerate() {
            // Templates drop a role that they do not know.
            if message["role"] == "developer" {
                message["role"] = "system".into();
            } else if message["role"] == "latest_reminder" && !self.mentions("latest_reminder") {
                return Err(invalid(format!("messages[{index}].role"), "this model has no such role"));
            }
        }
        self.abilities[usize::from(!conversation.tools.shown.is_empty())].adapt(&mut conversation, syntax);
        let mut said = None;
        if conversation.ending == Ending::Continue
            && let Some(Value::String(content)) =
                conversation.messages.last_mut().map(|last| &mut last["content"])
        {
            said = Some(content.trim().to_owned());
            *content += CUT;
        }
        let rejected =
            |why: &str| invalid("messages", format!("the chat template rejects them: {}", brief(why)));
        let mut prompt = self.fill_with_a_user(conversation).map_err(|error| rejected(&error.to_string()))?;
        if let Some(said) = said {
            // Templates may lay out the thinking in their own way.
            let answer = said.rsplit("<think>").next().and_then(|rest| rest.rsplit("</think>").next());
            let cut =
                prompt.rfind(CUT.trim_end()).filter(|_| prompt.contains(answer.unwrap_or_default().trim()));
            let cut = cut.ok_or_else(|| rejected("it leaves out the one to continue"))?;
            let is_trimmed = !prompt[cut..].starts_with(CUT);
            prompt.truncate(if is_trimmed { prompt[..cut].trim_end().len() } else { cut });
        }
        Ok(prompt)
    }

    /// Many templates refuse a conversation that the user has not opened, so it then gets an empty message.
    fn fill_with_a_user(&self, mut conversation: Conversation) -> Result<String, Error> {
        let Some(place) = adapt::missing_user(&conversation.messages) else { return self.fill(conversation) };
        self.fill(conversation.clone()).or_else(|error| {
            conversation.messages.insert(place, serde_json::json!({"role": "user", "content": ""}));
            self.fill(conversation).map_err(|_| error)
        })
    }

    fn fill(&self, conversation: Conversation) -> Result<String, Error> {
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

/// `{% generation %}` marks text for training and renders as its body, which is what `with` does.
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
