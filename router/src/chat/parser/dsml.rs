//! A block of calls as DeepSeek V4 writes it, turned into JSON arguments on the way.
//!
//! ```text
//! <｜DSML｜invoke name="f">
//! <｜DSML｜parameter name="city" string="true">raw text</｜DSML｜parameter>
//! <｜DSML｜parameter name="days" string="false">JSON</｜DSML｜parameter>
//! </｜DSML｜invoke>
//! ```
//!
//! No tag of the dialect is ever let out, and the arguments of a call that ends are always valid JSON.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::Output;
use super::until::Until;

const OPEN: &str = "<｜DSML｜";
const CLOSE: &str = "</｜DSML｜";

#[derive(Default)]
pub struct Dsml {
    place: Place,
    /// Inside a call, how many parameters it has had.
    parameters: Option<usize>,
}

#[derive(Default)]
enum Place {
    #[default]
    BetweenTags,
    /// In words that the model has put between calls.
    Stray,
    Tag {
        text: String,
        quoted: bool,
    },
    /// A string is passed on as it comes.
    String(Until),
    /// Any other value is held until it is known to be JSON.
    Json(Until, String),
}

impl Dsml {
    /// Returns whether the block has ended.
    pub fn push(&mut self, character: char, out: &mut Output) -> bool {
        match &mut self.place {
            Place::BetweenTags | Place::Stray if character == '<' => {
                self.place = Place::Tag { text: character.into(), quoted: false };
            }
            Place::BetweenTags if character.is_whitespace() => {}
            Place::BetweenTags | Place::Stray => self.stray(character.into(), out),
            Place::Tag { text, quoted } => {
                let mut tag = std::mem::take(text);
                tag.push(character);
                if ![OPEN, CLOSE].iter().any(|start| start.starts_with(&tag) || tag.starts_with(start)) {
                    tag.pop();
                    self.stray(tag, out);
                    return self.push(character, out);
                }
                if character == '>' && !*quoted {
                    return self.obey(&tag, out);
                }
                (*text, *quoted) = (tag, *quoted != (character == '"'));
            }
            Place::String(until) => {
                let mut text = String::new();
                if until.push(character, &mut text) {
                    out.arguments('"');
                    self.place = Place::BetweenTags;
                } else {
                    let quoted = quote(&text);
                    out.arguments(&quoted[1..quoted.len() - 1]);
                }
            }
            Place::Json(until, text) => {
                if until.push(character, text) {
                    let is_json = serde_json::from_str::<IgnoredAny>(text).is_ok();
                    out.arguments(if is_json { text.trim().into() } else { quote(text) });
                    self.place = Place::BetweenTags;
                }
            }
        }
        false
    }

    fn stray(&mut self, text: String, out: &mut Output) {
        self.place = Place::Stray;
        if self.parameters.is_none() {
            out.text(text);
        }
    }

    fn obey(&mut self, tag: &str, out: &mut Output) -> bool {
        self.place = Place::BetweenTags;
        let is = |start, kind| tag.strip_prefix(start).is_some_and(|rest| rest.starts_with(kind));
        let attribute = |key| Some(tag.split_once(&format!("{key}=\""))?.1.split_once('"')?.0);
        if is(OPEN, "invoke") || is(CLOSE, "invoke") || is(CLOSE, "tool_calls") {
            self.end_call(out);
        }
        match (attribute("name"), &mut self.parameters) {
            (Some(name), _) if is(OPEN, "invoke") && !name.is_empty() => {
                out.begin_call(name.into());
                out.arguments('{');
                self.parameters = Some(0);
            }
            (Some(name), Some(count)) if is(OPEN, "parameter") => {
                out.arguments(format!("{}{}: ", if *count > 0 { ", " } else { "" }, quote(name)));
                *count += 1;
                let until = Until::new("</｜DSML｜parameter>", "");
                if attribute("string") == Some("true") {
                    out.arguments('"');
                    self.place = Place::String(until);
                } else {
                    self.place = Place::Json(until, String::new());
                }
            }
            _ => {}
        }
        is(CLOSE, "tool_calls")
    }

    fn end_call(&mut self, out: &mut Output) {
        if self.parameters.take().is_some() {
            out.arguments('}');
            out.end_call();
        }
    }
}

fn quote(text: &str) -> String {
    Value::from(text).to_string()
}
