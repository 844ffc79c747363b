//! The second executor: Qwen3 as three compiled PyPTO programs, with no `Device` beneath.
//!
//! A `bundle` is held to the `contract`, and `sizing` settles the limits. The `weights` go to the card
//! as the programs' `signature` wants them. The `executor` then makes each step a `batch` for the `programs`.

mod batch;
mod bundle;
mod contract;
mod executor;
mod programs;
mod rings;
mod signature;
mod sizing;
mod warm_up;
mod weights;

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use pypto_common::log::Bytes;
use pypto_common::{OrRefuse, refuse};
use pypto_kernels::Precision;
use pypto_kernels::simpler::{self, Callable, Chip, Ring, Rings, Setup};
use pypto_proto::{LoadRequest, Progress, Pypto};

use self::bundle::Bundle;
use self::contract::Fitted;
pub use self::executor::OnPrograms;
use self::programs::{Programs, State};
use self::signature::{Dimensions, Signature};
use crate::blueprint::Outline;
use crate::checkpoint::refuse_bad_values;
use crate::dense::DenseBlueprint;
use crate::startup::Plan;

/// An open card, and a bundle that fits it and the model. No weights have been read.
pub struct Prepared {
    pub plan: Plan,
    /// Of the bundle.
    pub fingerprint: u64,
    chip: Chip,
    rings: Rings,
    dimensions: Dimensions,
    callables: [Callable; 3],
}

impl Prepared {
    pub fn new(request: &LoadRequest, flags: &Pypto, model: &DenseBlueprint) -> Result<Self> {
        let bundle = Bundle::read(Path::new(&flags.bundle)).or_refuse()?;
        let Fitted { dimensions, runtime, callables } =
            contract::check(&bundle, model, request).or_refuse()?;
        let rings = rings::settle(flags, &bundle.rings).or_refuse()?;
        let outline = Outline {
            modules: Vec::new(),
            family: format!("{:?}", model.config.architecture),
            layers: dimensions.layers,
            vocab: dimensions.vocab,
            max_positions: model.config.max_positions,
            page_tokens: Some(dimensions.page_tokens as u32),
            weight_bytes: Signature::new(&dimensions).weights().map(|spec| spec.bytes() as u64).sum(),
            precisions: vec![Precision::Bfloat16],
        };
        let mut limits = sizing::limits(request, &dimensions, outline.max_positions).or_refuse()?;

        let card = request
            .placement
            .as_ref()
            .and_then(|placement| placement.card)
            .context("the rank has no card")?;
        let sizes = rings::describe(&rings, &Ring::ALL);
        tracing::info!("Model: {outline}");
        tracing::info!("Back end: Simpler on {} card {card}; executor: PyPTO programs", bundle.platform);
        let setup =
            Setup { card, aicpu_threads: bundle.runtime.aicpu_threads, sdma: bundle.runtime.sdma, rings };
        let chip = match Chip::open(&runtime, setup) {
            Err(error @ simpler::Error::Invalid(_)) => Err(error).or_refuse()?,
            opened => opened.with_context(|| format!("cannot open card {card} with {sizes}"))?,
        };
        tracing::info!("Rings: {sizes}; the runtime holds {}", Bytes(chip.committed_bytes()));

        let spare = 1.0 - request.npu.as_ref().map_or(1.0, |npu| npu.memory_utilization);
        let usable = chip.memory()?.map(|(free, total)| free.saturating_sub((total as f64 * spare) as u64));
        if usable.is_none() && runtime.sim_context.is_none() && request.pages.is_none() {
            refuse!("the runtime cannot tell how much memory card {card} has, so --num-kv-blocks is needed");
        }
        let (memory, pool) =
            sizing::cache(request, &dimensions, &mut limits, outline.weight_bytes, usable).or_refuse()?;
        Ok(Self {
            plan: Plan { outline, limits, memory, pools: vec![pool] },
            fingerprint: bundle.fingerprint,
            chip,
            rings,
            dimensions,
            callables,
        })
    }

    /// Loads the weights, makes the cache and warms up.
    pub fn load(self, model: &DenseBlueprint, report: &dyn Fn(Progress)) -> Result<Programs> {
        let Self { plan, mut chip, rings, dimensions, callables, .. } = self;
        let [prefill, decode, top_k] = callables.map(|callable| chip.register(callable));
        let (prefill, decode, top_k) = (prefill?, decode?, top_k?);

        let began = Instant::now();
        let mut progress = Progress { done_bytes: 0, total_bytes: plan.memory.weights };
        let mut loaded = |bytes| {
            progress.done_bytes += bytes;
            report(progress);
        };
        let weights = weights::load(&chip, &dimensions, &model.tensors, &model.config.rotary, &mut loaded)
            .map_err(refuse_bad_values)?;
        tracing::info!("Loaded the weights in {:.2} s", began.elapsed().as_secs_f64());

        let (began, advancing) = (Instant::now(), || report(progress));
        let state = State::new(&chip, &dimensions, plan.pools[0].group.pages, advancing).context(
            "cannot make the cache; a lower --num-kv-blocks or --npu-memory-utilization takes less",
        )?;
        let signature = Signature::new(&dimensions);
        let mut programs =
            Programs { chip, rings, dimensions, signature, prefill, decode, top_k, weights, state };
        warm_up::warm_up(&mut programs, &plan.limits, advancing)?;
        tracing::info!(
            "Cleared the cache and ran the largest steps in {:.2} s",
            began.elapsed().as_secs_f64()
        );
        Ok(programs)
    }
}
