//! The plain format, where a line is one prompt and its answer is the text as the model wrote it.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde::Serialize;
use serde_json::value::RawValue;

use super::line::{Line, LineAnswer, parse, take_id};
use super::model::BatchModel;
use crate::api::input::fields::{ModelField, fields};
use crate::api::{chat, completions};
use crate::engine::Finish;
use crate::request::{ApiRequest, PreparedRequest};

/// The ids that an answer copies from its line.
#[derive(Serialize)]
pub struct LineIds {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    custom_id: Option<Box<RawValue>>,
}

#[derive(Serialize)]
struct PlainOutputLine {
    index: u64,
    #[serde(flatten)]
    ids: LineIds,
    text: String,
    token_ids: Vec<u32>,
    finish_reason: Option<Finish>,
}

pub fn read(line: &Line) -> Result<(LineIds, ApiRequest)> {
    let mut given = line.fields()?;
    let ids = LineIds { id: take_id(&mut given, "id"), custom_id: take_id(&mut given, "custom_id") };
    let mut body = parse(given)?;
    if body["max_tokens"].is_null() {
        body["max_tokens"] = body["max_new_tokens"].take();
    }
    fields::<ModelField>(&body)?;
    let request = match (body["prompt"].is_null(), body["messages"].is_null()) {
        (false, true) => completions::read_request(&body)?,
        (true, false) => chat::read_request(&body)?,
        _ => bail!("expected either `prompt` or `messages`, or a whole file in OpenAI's batch format"),
    };
    let advice = "unless the file is in OpenAI's batch format";
    ensure!(request.prompts.len() == 1, "prompt: expected one prompt on each line, {advice}");
    ensure!(request.options.choices() == 1, "n: a line has one answer, {advice}");
    ensure!(request.top_logprobs.is_none(), "logprobs: they are not reported, {advice}");
    ensure!(request.prompt_logprobs.is_none(), "prompt_logprobs: they are not reported, {advice}");
    Ok((ids, ApiRequest { parse: false, ..request }))
}

pub fn prepare(model: &BatchModel, line: &Line) -> Result<(LineIds, Vec<PreparedRequest>)> {
    let (ids, request) = read(line)?;
    Ok((ids, model.prepare(request, line.index)?))
}

/// Answers a line. The plain format has no way to report an error, so any error ends the run.
pub async fn answer(model: Arc<BatchModel>, line: Line) -> Result<LineAnswer> {
    let index = line.index;
    let preparer = Arc::clone(&model);
    let (ids, prompts) = tokio::task::spawn_blocking(move || prepare(&preparer, &line)).await??;
    let answer = model.generate(prompts).await?.0.remove(0);
    let text = answer.text();
    let token_ids = answer.token_ids();
    let json = serde_json::to_string(&PlainOutputLine {
        index,
        ids,
        text,
        token_ids,
        finish_reason: answer.finish,
    })?;
    Ok(LineAnswer { json, is_error: false, tokens: answer.generated.len() })
}
