//! `generate --input --output`: JSON Lines in, JSON Lines out, in the same order.
//!
//! The output file is left alone until the first answer is there. It then grows by whole lines, so a
//! run that fails leaves every answer before the first unfinished one.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use pypto_common::OrRefuse;
use pypto_common::files::read_text;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Named, run_all, summary, with_engine};
use crate::engine::{Delta, Finish};
use crate::launch::Settings;
use crate::progress::{Progress, Unit};
use crate::request::Ask;
use crate::text::parse_json;

#[derive(Serialize)]
struct Line<'a> {
    index: usize,
    #[serde(skip_serializing_if = "Value::is_null")]
    id: &'a Value,
    text: &'a str,
    token_ids: Vec<u32>,
    finish_reason: Option<Finish>,
}

pub fn generate_batch(settings: Settings, input: &Path, output: &Path) -> Result<()> {
    let (ids, asks) = read_input(input).or_refuse()?;
    let cannot_write = || format!("cannot write --output {}", output.display());
    check_output(input, output).with_context(cannot_write).or_refuse()?;

    with_engine(settings, asks, async |engine, prompts| {
        let (began, mut tokens, mut file) = (Instant::now(), 0, None);
        let mut progress = Progress::new("Generating", Unit::Items);
        progress.set(0, ids.len() as u64);
        let write = |index: usize, answer: Delta| {
            let (id, token_ids) = (&ids[index], answer.token_ids());
            tokens += token_ids.len();
            let line = serde_json::to_string(&Line {
                index,
                id,
                text: &answer.text(),
                token_ids,
                finish_reason: answer.finish,
            })?;
            let file = match &mut file {
                Some(file) => file,
                None => file.insert(File::create(output).with_context(cannot_write)?),
            };
            file.write_all((line + "\n").as_bytes()).with_context(cannot_write)
        };
        run_all(engine, prompts, |done| progress.set(done as u64, ids.len() as u64), write).await?;

        tracing::info!("{}", summary(tokens, began));
        Ok(())
    })
}

/// Each line's `id`, and what it asks.
fn read_input(input: &Path) -> Result<(Vec<Value>, Vec<Named<Ask>>)> {
    let (mut ids, mut asks) = (Vec::new(), Vec::new());
    for (number, line) in (1..).zip(read_text(input)?.lines()) {
        // Files that were joined together have a byte-order mark at the start of each part.
        let line = line.trim_start_matches('\u{feff}').trim();
        if !line.is_empty() {
            let name = format!("{}, line {number}", input.display());
            let (id, prompt) = read_line(line).context(name.clone())?;
            ids.push(id);
            asks.push(Named { name, prompt });
        }
    }
    ensure!(!asks.is_empty(), "{} has no prompts", input.display());
    Ok((ids, asks))
}

fn read_line(line: &str) -> Result<(Value, Ask)> {
    let mut body = match parse_json(line.as_bytes()).context("expected one JSON object on each line")? {
        Value::String(prompt) => json!({"prompt": prompt}),
        body @ Value::Object(_) => body,
        _ => bail!("expected an object or a string"),
    };
    if body["max_tokens"].is_null() {
        body["max_tokens"] = body["max_new_tokens"].take();
    }
    let ask = match (body["prompt"].is_null(), body["messages"].is_null()) {
        (false, true) => Ask::completion(&body)?,
        (true, false) => Ask::chat(&body)?,
        _ => bail!("expected either `prompt` or `messages`"),
    };
    ensure!(ask.prompts.len() == 1, "prompt: expected one prompt on each line");
    ensure!(ask.options.choices() == 1, "n: a batch has one answer for each line");
    ensure!(ask.top_logprobs.is_none(), "logprobs: a batch does not report them");
    ensure!(ask.prompt_logprobs.is_none(), "prompt_logprobs: a batch does not report them");
    Ok((body["id"].take(), ask))
}

/// Finds out now what would otherwise fail after the model has loaded.
fn check_output(input: &Path, output: &Path) -> Result<()> {
    match fs::metadata(output) {
        // Opening a pipe just to try it would end its reader.
        Ok(found) if !found.is_file() && !found.is_dir() => {}
        Ok(found) => {
            let input = fs::metadata(input)?;
            ensure!((found.dev(), found.ino()) != (input.dev(), input.ino()), "it is the input file");
            OpenOptions::new().append(true).open(output)?;
        }
        Err(_) => {
            let folder = output.parent().filter(|folder| !folder.as_os_str().is_empty());
            tempfile::tempfile_in(folder.unwrap_or(Path::new(".")))?;
        }
    }
    Ok(())
}
