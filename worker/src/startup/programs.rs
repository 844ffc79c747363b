//! The start of a model from a PyPTO bundle, whose runtime opens the card itself.

use std::time::Instant;

use anyhow::Result;
use pypto_common::refuse;
use pypto_proto::PyptoPrograms;

use super::start::Start;
use crate::executor::Runner;
use crate::executor::pypto::qwen3::{self, OpenedBundle, ProgramForward};
use crate::models::CheckedModel;
use crate::models::decoder::DecoderLoader;

/// Checks the bundle, opens the card and plans its memory, without reading any weights.
pub fn prepare<'a>(
    start: &'a Start,
    card: u32,
    settings: &PyptoPrograms,
) -> Result<(OpenedBundle, &'a DecoderLoader)> {
    const ADVICE: &str = "leave out --pypto-bundle to use the operator back end";
    let request = start.request;
    for (flag, is_wanted) in [
        ("--enable-lora", request.adapters.is_some()),
        ("--enable-sleep-mode", request.may_sleep),
        ("--host-cache-bytes", request.host_cache_bytes > 0),
    ] {
        if is_wanted {
            refuse!("{flag} cannot go with a PyPTO bundle; {ADVICE}");
        }
    }
    let CheckedModel::Decoder(model) = &start.model else {
        refuse!("{} cannot run from a PyPTO bundle yet; {ADVICE}", start.model.info().family);
    };
    Ok((OpenedBundle::new(request, settings, card, model)?, model))
}

pub fn start(start: &Start, card: u32, settings: &PyptoPrograms) -> Result<Runner<ProgramForward>> {
    let (prepared, model) = prepare(start, card, settings)?;
    let plan = prepared.plan.clone();
    let bundle_fingerprint = prepared.bundle_fingerprint;
    start.log_lowered_length(&plan);
    let forward = start.load_weights(&plan, |loaded| prepared.load(model, start.isa, loaded))?;
    let candidates = forward.max_candidates();

    let mut runner = start.runner(forward, &plan);
    runner.description.fingerprint ^= bundle_fingerprint;
    runner.description.unmixed_steps = true;
    runner.description.last_logits_only = true;
    let began = Instant::now();
    start.warm_up(&mut runner, |warmup| qwen3::warm_up(warmup, candidates))?;
    tracing::info!("Ran the largest steps in {:.2} s", began.elapsed().as_secs_f64());
    Ok(runner)
}
