//! `--prompt`: answers on standard output, in the format that scripts parse.

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Context, Result};
use pypto_common::refuse;

use super::{Named, run_all, summary, with_engine};
use crate::engine::{Delta, Engine, Finish};
use crate::launch::Settings;
use crate::request::{Ask, Prepared};

const SHOWN_TOKEN_IDS: usize = 64;

/// With `stream`, the text is printed as it comes. The output is the same either way.
pub fn generate_prompts(settings: Settings, prompts: Vec<String>, stream: bool) -> Result<()> {
    let count = prompts.len();
    if stream && count > 1 {
        refuse!("streaming takes one --prompt, not {count}");
    }
    if !settings.lora.modules.is_empty() {
        tracing::warn!("No effect with --prompt, which the base model continues: --lora-modules");
    }
    let asks = (1..)
        .zip(prompts)
        .map(|(number, text)| Named { name: format!("prompt {number}"), prompt: Ask::text(text) });
    with_engine(settings, asks.collect(), async |engine, mut prompts| {
        let (began, mut out, mut tokens) = (Instant::now(), io::stdout(), 0);
        if stream {
            tokens = print_as_it_comes(engine, prompts.remove(0), &mut out).await?;
        }
        let print = |index: usize, answer: Delta| {
            tokens += answer.generated.len();
            print_start(index, count, &mut out)?;
            write!(out, "{}", answer.text())?;
            print_end(&answer, &mut out)
        };
        run_all(engine, prompts, |_| (), print).await?;

        Ok(writeln!(out, "{}", summary(tokens, began))?)
    })
}

/// Returns how many tokens there were.
async fn print_as_it_comes(engine: &Engine, prompt: Named<Prepared>, out: &mut impl Write) -> Result<usize> {
    let (mut generation, mut answer) = (engine.submit(vec![prompt.prompt])?, Delta::default());
    print_start(0, 1, out)?;
    while let Some(delta) = generation.next().await.context(prompt.name.clone())? {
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
