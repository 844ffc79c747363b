//! Answers each `--prompt` on standard output, in the format that scripts parse.
//!
//! Every prompt is checked before any runs, and the first failure cancels the rest.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use pypto_common::{OrRefuse, refuse};

use super::run::{summary, with_service};
use crate::engine::{Delta, Engine, Finish};
use crate::launch::Settings;
use crate::request::{ApiRequest, PreparedRequest, Preprocessor};

const SHOWN_TOKEN_IDS: usize = 64;

/// Continues each of `prompts`. With `stream`, the text is printed as it comes. The output is the same either way.
pub fn generate_prompts(settings: Settings, prompts: Vec<String>, stream: bool) -> Result<()> {
    if stream && prompts.len() > 1 {
        refuse!("streaming takes one --prompt, not {}", prompts.len());
    }
    if !settings.lora.modules.is_empty() {
        tracing::warn!("No effect with --prompt, which the base model continues: --lora-modules");
    }
    with_service(settings, async |service| {
        let preparer = Arc::clone(&service);
        let mut prompts =
            tokio::task::spawn_blocking(move || prepare(&preparer.preprocessor, prompts)).await??;
        let began = Instant::now();
        let mut out = io::stdout();
        let tokens = if stream {
            print_streaming(&service.engine, prompts.remove(0), &mut out).await?
        } else {
            print_in_order(&service.engine, prompts, &mut out).await?
        };
        Ok(writeln!(out, "{}", summary(tokens, began))?)
    })
}

fn prepare(preprocessor: &Preprocessor, prompts: Vec<String>) -> Result<Vec<PreparedRequest>> {
    let prepare = |(index, text)| {
        Ok(preprocessor.prepare(ApiRequest::text(text)).context(name(index)).or_refuse()?.remove(0))
    };
    prompts.into_iter().enumerate().map(prepare).collect()
}

fn name(index: usize) -> String {
    format!("prompt {}", index + 1)
}

/// Runs `prompts` together, and returns how many tokens there were.
async fn print_in_order(
    engine: &Engine,
    prompts: Vec<PreparedRequest>,
    out: &mut impl Write,
) -> Result<usize> {
    let count = prompts.len();
    let answer = async |(index, prompt): (usize, PreparedRequest)| {
        let submitted = engine.submit_when_free(vec![prompt]).next().expect("there is one prompt");
        let answer = async { submitted.await?.collect().await };
        answer.await.map(|mut answers| (index, answers.remove(0))).context(name(index))
    };
    let mut answers = stream::iter(prompts).enumerate().map(answer).buffer_unordered(engine.capacity());
    let mut early = BTreeMap::new();
    let mut next = 0;
    let mut tokens = 0;
    while let Some(answer) = answers.next().await {
        early.extend([answer?]);
        while let Some(answer) = early.remove(&next) {
            print_start(next, count, out)?;
            write!(out, "{}", answer.text())?;
            print_end(&answer, out)?;
            tokens += answer.generated.len();
            next += 1;
        }
    }
    Ok(tokens)
}

/// Prints the answer as it is generated, and returns how many tokens it had.
async fn print_streaming(engine: &Engine, prompt: PreparedRequest, out: &mut impl Write) -> Result<usize> {
    let mut generation = engine.submit(vec![prompt])?;
    let mut answer = Delta::default();
    print_start(0, 1, out)?;
    while let Some(delta) = generation.next().await.with_context(|| name(0))? {
        write!(out, "{}", delta.text())?;
        out.flush()?;
        answer.append(delta);
    }
    print_end(&answer, out)?;
    Ok(answer.generated.len())
}

fn print_start(index: usize, count: usize, out: &mut impl Write) -> Result<()> {
    Ok(write!(out, "-- prompt {}/{count} --\ntext: ", index + 1)?)
}

fn print_end(answer: &Delta, out: &mut impl Write) -> Result<()> {
    let mut ids = answer.token_ids();
    ids.truncate(SHOWN_TOKEN_IDS);
    Ok(writeln!(out, "\ntoken_ids: {ids:?}\nfinish_reason: {}", answer.finish.map_or("", Finish::name))?)
}
