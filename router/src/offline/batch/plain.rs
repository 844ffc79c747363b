//! The plain format, where a line is one prompt and its answer is the text as the model wrote it.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde::Serialize;
use serde_json::value::RawValue;

use super::line::{Answer, Line, parse, take_id};
use super::model::Model;
use crate::engine::Finish;
use crate::http::ModelField;
use crate::request::{Ask, Prepared, fields};

/// What an answer copies from its line.
#[derive(Serialize)]
pub struct Labels {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    custom_id: Option<Box<RawValue>>,
}

#[derive(Serialize)]
struct OutputLine {
    index: u64,
    #[serde(flatten)]
    labels: Labels,
    text: String,
    token_ids: Vec<u32>,
    finish_reason: Option<Finish>,
}

pub fn read(line: &Line) -> Result<(Labels, Ask)> {
    let mut given = line.fields()?;
    let labels = Labels { id: take_id(&mut given, "id"), custom_id: take_id(&mut given, "custom_id") };
    let mut body = parse(given)?;
    if body["max_tokens"].is_null() {
        body["max_tokens"] = body["max_new_tokens"].take();
    }
    fields::<ModelField>(&body)?;
    let ask = match (body["prompt"].is_null(), body["messages"].is_null()) {
        (false, true) => Ask::completion(&body)?,
        (true, false) => Ask::chat(&body)?,
        _ => bail!("expected either `prompt` or `messages`, or a whole file in OpenAI's batch format"),
    };
    let advice = "unless the file is in OpenAI's batch format";
    ensure!(ask.prompts.len() == 1, "prompt: expected one prompt on each line, {advice}");
    ensure!(ask.options.choices() == 1, "n: a line has one answer, {advice}");
    ensure!(ask.top_logprobs.is_none(), "logprobs: they are not reported, {advice}");
    ensure!(ask.prompt_logprobs.is_none(), "prompt_logprobs: they are not reported, {advice}");
    Ok((labels, Ask { parse: false, ..ask }))
}

pub fn prepare(model: &Model, line: &Line) -> Result<(Labels, Vec<Prepared>)> {
    let (labels, ask) = read(line)?;
    Ok((labels, model.prepare(ask, line.index)?))
}

/// The format has no way to tell of an error, so any error ends the run.
pub async fn answer(model: Arc<Model>, line: Line) -> Result<Answer> {
    let (index, preparer) = (line.index, Arc::clone(&model));
    let (labels, prompts) = tokio::task::spawn_blocking(move || prepare(&preparer, &line)).await??;
    let answer = model.generate(prompts).await?.0.remove(0);
    let (text, token_ids) = (answer.text(), answer.token_ids());
    let json =
        serde_json::to_string(&OutputLine { index, labels, text, token_ids, finish_reason: answer.finish })?;
    Ok(Answer { json, is_error: false, tokens: answer.generated.len() })
}
