//! One line of a batch file, and its answer.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::api::input::fields::MAX_BODY_BYTES;
use crate::error::brief;
use crate::text::parse_json;

/// A line has the same size limit as a body over HTTP.
pub const MAX_LINE_BYTES: usize = MAX_BODY_BYTES;

#[derive(Clone, Copy, PartialEq)]
pub enum BatchFormat {
    /// A line is a prompt or the body of a request.
    Plain,
    /// A line has a `custom_id`, a `url` and a `body`.
    OpenAi,
}

pub struct Line {
    /// The line's position among the lines that are not blank, from 0.
    pub index: u64,
    /// The line's number, as an editor shows it.
    pub number: u64,
    /// A line that is over the limit has been cut just past it.
    pub bytes: Vec<u8>,
}

/// The fields of a line as they were written, since parsing would round a long id and respell its escapes.
pub type RawFields<'a> = BTreeMap<String, &'a RawValue>;

pub struct LineAnswer {
    /// The line of the output, without its newline.
    pub json: String,
    pub is_error: bool,
    pub tokens: usize,
}

impl Line {
    /// Returns the line's fields. A line that is just a string is taken as a `prompt`.
    pub fn fields(&self) -> Result<RawFields<'_>> {
        ensure!(self.bytes.len() <= MAX_LINE_BYTES, "it is over the limit of {} MiB", MAX_LINE_BYTES >> 20);
        let text = str::from_utf8(&self.bytes).ok().context("it is not UTF-8; save the file as UTF-8")?;
        let expected = "expected one JSON object on each line";
        if text.starts_with('{') {
            return serde_json::from_str(text).context(expected);
        }
        match serde_json::from_str::<&RawValue>(text).context(expected)? {
            prompt if text.starts_with('"') => Ok([("prompt".into(), prompt)].into()),
            _ => bail!("expected an object or a string"),
        }
    }

    /// Returns the format that the line is in. A broken line may be in neither.
    pub fn format(&self) -> Option<BatchFormat> {
        let fields = self.fields().ok()?;
        let has_any = |keys: &[&str]| keys.iter().any(|&key| fields.contains_key(key));
        if has_any(&["prompt", "messages"]) {
            Some(BatchFormat::Plain)
        } else {
            (has_any(&["body"]) && has_any(&["custom_id", "url"])).then_some(BatchFormat::OpenAi)
        }
    }
}

/// Returns the object that `fields` make up.
pub fn parse(fields: RawFields) -> Result<Value> {
    let parse = |(key, raw): (String, &RawValue)| {
        let value = parse_json(raw.get().as_bytes()).with_context(|| brief(&key))?;
        Ok((key, value))
    };
    fields.into_iter().map(parse).collect()
}

/// Takes an id out of `fields`, unless it is null.
pub fn take_id(fields: &mut RawFields, key: &str) -> Option<Box<RawValue>> {
    fields.remove(key).filter(|id| id.get() != "null").map(RawValue::to_owned)
}
