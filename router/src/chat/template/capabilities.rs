//! Learns what a template can show, and how it writes a tool call, by rendering made-up conversations.

use serde_json::{Value, json};

use super::jinja::JinjaTemplate;
use crate::chat::conversation::{Conversation, Ending, calls};
use crate::chat::parser::only_call;
use crate::chat::tool_parsers::{CallSyntax, HERMES, HistoryCall};
use crate::chat::tools::{Tool, Tools};
use crate::error::brief;

// No template has any of these texts of its own.
const QUESTION: &str = "made-up question";
const ANSWER: &str = "made-up answer";
const REMARK: &str = "made-up remark";
const RULE: &str = "made-up rule";
const LATER_RULE: &str = "made-up reminder";
const RESULT: &str = "made-up result";
const FUNCTION: &str = "made_up_function";
const LONG_ID: &str = "call_0123456789abcdef01234567";
const VALUES: [&str; 2] = ["first_value", "second_value"];

/// What a template can show. The default value stands for a template that can show everything.
#[derive(Default)]
pub struct Capabilities {
    pub omits_tools: bool,
    pub omits_calls: bool,
    pub omits_results: bool,
    pub form: CallForm,
    pub one_call_per_message: bool,
    /// Whether the template fails on arguments that are text, such as those of a call that was cut short.
    pub needs_objects: bool,
    /// Whether the template shows what the assistant said before its calls only if that is a message of its own.
    pub needs_text_apart: bool,
    /// Whether the template drops an opening message of the assistant's, or takes it for the user's.
    pub needs_user_first: bool,
    /// Whether the template refuses call ids as long as OpenAI's. Mistral's take only nine letters or digits.
    pub needs_short_ids: bool,
    /// Whether the template refuses a user message right after another.
    pub needs_users_joined: bool,
    /// Whether the template refuses a user message right after a tool result.
    pub needs_answer_to_results: bool,
    pub system: SystemPlace,
    /// Whether the template shows the system message only if the last message is the user's.
    pub system_needs_user_last: bool,
}

/// What a message must be like for the template to show its calls.
#[derive(Clone, Copy, Default)]
pub struct CallForm {
    pub null_content: bool,
    pub text_arguments: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum SystemPlace {
    #[default]
    Anywhere,
    First,
    Nowhere,
}

impl Capabilities {
    pub fn probe(template: &JinjaTemplate, with_tools: bool) -> Self {
        let shows = |messages: &[Value], texts: &[&str]| {
            let prompt = template.render_probe(messages, with_tools, Ending::NewTurn);
            texts.iter().all(|text| prompt.contains(text))
        };
        let question = message("user", QUESTION);
        let answer = message("assistant", ANSWER);
        // Nothing can be learnt from a template that does not even repeat the question.
        if !shows(std::slice::from_ref(&question), &[QUESTION]) {
            return Self::default();
        }
        let exchange = |calling: Value, count: usize| -> Vec<_> {
            [question.clone(), calling].into_iter().chain((0..count).map(result)).collect()
        };
        let shows_calls = |calling: Value, count: usize| {
            let messages = exchange(calling, count);
            shows(&messages, &VALUES[..count]) || shows(&messages[..2], &VALUES[..count])
        };
        let forms = [(false, false), (true, false), (false, true), (true, true)];
        let mut forms =
            forms.map(|(null_content, text_arguments)| CallForm { null_content, text_arguments }).into_iter();
        let form = forms.find(|&form| shows_calls(calling(form, 1), 1));
        let shown = form.unwrap_or_default();
        let rule = message("system", RULE);
        let later = message("system", LATER_RULE);
        let system = if !shows(&[rule.clone(), question.clone()], &[RULE]) {
            SystemPlace::Nowhere
        } else if !shows(
            &[rule.clone(), question.clone(), answer.clone(), later, question.clone()],
            &[RULE, LATER_RULE],
        ) {
            SystemPlace::First
        } else {
            SystemPlace::Anywhere
        };
        let lists_tools =
            template.render_probe(std::slice::from_ref(&question), true, Ending::NewTurn).contains(FUNCTION);
        let mut talking = calling(shown, 1);
        talking["content"] = REMARK.into();
        let apart = [
            question.clone(),
            message("assistant", REMARK),
            calling(shown, 1),
            result(0),
            answer.clone(),
            question.clone(),
        ];
        // This closure says whether the assistant's words after `earlier` are shown, and not as the user's would be.
        let tells_apart = |earlier: &[Value]| {
            let [ours, theirs] = ["assistant", "user"].map(|role| {
                template.render_probe(
                    &[earlier, &[message(role, ANSWER), question.clone()]].concat(),
                    with_tools,
                    Ending::NewTurn,
                )
            });
            ours.contains(ANSWER) && ours != theirs
        };
        let refuses =
            |messages: &[Value]| template.render_probe(messages, with_tools, Ending::NewTurn).is_empty();
        let one_exchange = exchange(calling(shown, 1), 1);
        let shows_results = shows(&one_exchange, &[RESULT]);
        let mut with_long_ids = one_exchange.clone();
        with_long_ids[1]["tool_calls"][0]["id"] = LONG_ID.into();
        with_long_ids[2]["tool_call_id"] = LONG_ID.into();
        let followed_by = |later: &[Value]| [&one_exchange, later].concat();
        let answered = [rule, question.clone(), answer.clone()];
        Self {
            needs_short_ids: shows_results && refuses(&with_long_ids),
            needs_users_joined: refuses(&[question.clone(), question.clone()]),
            needs_answer_to_results: refuses(&followed_by(std::slice::from_ref(&question)))
                && !refuses(&followed_by(&[answer, question.clone()])),
            system_needs_user_last: shows(&answered, &[ANSWER]) && !shows(&answered, &[RULE]),
            needs_text_apart: form.is_some()
                && (shown.null_content || !shows(&exchange(talking, 1), &[REMARK]))
                && shows(&apart, &[REMARK, ANSWER]),
            needs_user_first: !tells_apart(&[]) && tells_apart(&[message("user", "")]),
            omits_tools: with_tools && !lists_tools,
            omits_calls: form.is_none(),
            // A template that knows nothing of tools may still print any role, but its model has not seen that one.
            omits_results: !shows_results || !lists_tools && form.is_none(),
            form: shown,
            one_call_per_message: !shows_calls(calling(shown, 2), 2),
            needs_objects: !shows_calls(calling(CallForm { text_arguments: true, ..shown }, 1), 1),
            system,
        }
    }

    /// Returns the syntax in which the model writes calls. An error says what was found instead.
    pub fn call_syntax(&self, template: &JinjaTemplate) -> Result<&'static CallSyntax, String> {
        let question = message("user", QUESTION);
        let turn = |reply: Value| template.render_probe(&[question.clone(), reply], true, Ending::Closed);
        let plain = turn(message("assistant", ANSWER));
        let called = turn(calling(self.form, 1));
        if called.contains(VALUES[0]) {
            let shared = plain.chars().zip(called.chars()).take_while(|(ours, theirs)| ours == theirs);
            let written = &called[shared.map(|(character, _)| character.len_utf8()).sum()..];
            let written = written.rsplit("</think>").next().unwrap_or_default().trim_start();
            let expected = (FUNCTION.to_owned(), arguments(0));
            // A reader also takes near misses. So a key must be quoted, or bare, as in the syntax's own writing,
            // and only a marker may come before the way in which that starts.
            let quotes_keys =
                |text: &str| text.split_once("key").map(|(start, _)| start.ends_with(['"', '\'']));
            let call = HistoryCall::all(calls(&calling(CallForm::default(), 1)));
            let syntax = CallSyntax::all().find(|syntax| {
                let own = (syntax.write)(&call);
                quotes_keys(written) == quotes_keys(&own)
                    && (written.starts_with('<') || written.chars().next() == own.chars().next())
                    && only_call(syntax, tool(), written).as_ref() == Some(&expected)
            });
            return syntax
                .ok_or_else(|| format!("its template writes a call as {:?}", brief(written.trim())));
        }
        // The server describes the tools itself, in the syntax that most models have seen.
        if self.omits_tools || !self.omits_calls {
            return Ok(&HERMES);
        }
        // Some templates only tell the model how to write a call.
        let prompt = template.render_probe(&[question], true, Ending::NewTurn);
        let told =
            CallSyntax::all().find(|syntax| syntax.openings.iter().all(|opening| prompt.contains(opening)));
        told.ok_or_else(|| "its template lists tools, but shows no call".into())
    }

    /// Returns a prompt that has every kind of turn which the template can show.
    pub fn sample(&self, template: &JinjaTemplate) -> String {
        let question = message("user", QUESTION);
        let form = self.form;
        let conversations = [
            vec![message("system", RULE), question.clone()],
            vec![question.clone(), message("assistant", ANSWER), question.clone()],
            vec![question, calling(form, 1), result(0)],
        ];
        let prompts = conversations.iter().flat_map(|messages| {
            [false, true].map(|with_tools| template.render_probe(messages, with_tools, Ending::NewTurn))
        });
        prompts.collect()
    }
}

impl JinjaTemplate {
    /// Renders made-up messages. The prompt is empty if the template fails.
    fn render_probe(&self, messages: &[Value], with_tools: bool, ending: Ending) -> String {
        let shown = Vec::from_iter(with_tools.then(|| tool().shown(Some("Does nothing.".into()))));
        let tools = Tools { shown, ..Tools::default() };
        self.render(Conversation { messages: messages.into(), tools, ending, variables: Default::default() })
            .unwrap_or_default()
    }
}

fn tool() -> Tool {
    let properties = json!({"key": {"type": "string", "description": "Any text."}});
    Tool::function(
        FUNCTION.into(),
        Some(json!({"type": "object", "properties": properties, "required": ["key"]})),
        None,
    )
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn arguments(index: usize) -> Value {
    json!({"key": VALUES[index]})
}

/// Returns a call's id, which has the nine letters or digits that Mistral's templates insist on.
fn id(index: usize) -> String {
    format!("call0000{index}")
}

fn calling(form: CallForm, count: usize) -> Value {
    let calls = (0..count).map(|index| {
        let arguments =
            if form.text_arguments { arguments(index).to_string().into() } else { arguments(index) };
        json!({"id": id(index), "type": "function", "function": {"name": FUNCTION, "arguments": arguments}})
    });
    json!({"role": "assistant", "content": (!form.null_content).then_some(""), "tool_calls": calls.collect::<Value>()})
}

fn result(index: usize) -> Value {
    json!({"role": "tool", "tool_call_id": id(index), "content": RESULT})
}
