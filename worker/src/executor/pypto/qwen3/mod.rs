//! Qwen3 as three compiled programs: prefill, decode and top-k.
//!
//! A bundle is held to the `contract`, and `sizing` settles the limits. The `weights` go to the card as the programs'
//! `signature` wants them. The `forward` pass then makes each step a `batch` for the `programs`.

mod batch;
mod contract;
mod forward;
mod programs;
mod signature;
mod sizing;
mod warmup;
mod weights;

use std::path::Path;

use anyhow::{Context, Result};
use pypto_common::log::Bytes;
use pypto_common::{OrRefuse, refuse};
use pypto_kernels::WeightFormat;
use pypto_kernels::cpu::Isa;
use pypto_kernels::simpler::{self, Callable, Chip, ChipSetup, Ring, Rings};
use pypto_proto::{LoadRequest, PyptoPrograms};

use self::contract::Fitted;
pub use self::forward::ProgramForward;
use self::programs::{Programs, State};
use self::signature::{Dimensions, Signature};
pub use self::warmup::warm_up;
use super::runtime::bundle::Bundle;
use super::runtime::rings;
use crate::models::decoder::DecoderLoader;
use crate::plan::{ModelInfo, Plan};

/// An open card, and a bundle that fits it and the model. No weights have been read.
pub struct OpenedBundle {
    pub plan: Plan,
    pub bundle_fingerprint: u64,
    chip: Chip,
    rings: Rings,
    dimensions: Dimensions,
    callables: [Callable; 3],
}

impl OpenedBundle {
    pub fn new(
        request: &LoadRequest,
        flags: &PyptoPrograms,
        card: u32,
        model: &DecoderLoader,
    ) -> Result<Self> {
        let bundle = Bundle::read(Path::new(&flags.bundle)).or_refuse()?;
        let Fitted { dimensions, runtime, callables } =
            contract::check(&bundle, model, request, flags).or_refuse()?;
        let rings = rings::choose(flags, &bundle.rings).or_refuse()?;
        let info = ModelInfo {
            family: model.config.family.name,
            layers: dimensions.layers,
            vocab: dimensions.vocab,
            max_positions: model.config.max_positions,
            page_tokens: Some(dimensions.page_tokens as u32),
            weight_bytes: Signature::new(&dimensions).weights().map(|spec| spec.bytes() as u64).sum(),
            formats: vec![WeightFormat::Bfloat16],
            ..ModelInfo::default()
        };
        let mut plan = sizing::plan(request, &dimensions, info).or_refuse()?;

        let sizes = rings::describe(&rings, &Ring::ALL);
        tracing::info!("Model: {}", plan.model);
        tracing::info!("Back end: Simpler on {} card {card}; executor: PyPTO programs", bundle.platform);
        let setup =
            ChipSetup { card, aicpu_threads: bundle.runtime.aicpu_threads, sdma: bundle.runtime.sdma, rings };
        let chip = match Chip::open(&runtime, setup) {
            Err(error @ simpler::Error::Invalid(_)) => Err(error).or_refuse()?,
            opened => opened.with_context(|| format!("cannot open card {card} with {sizes}"))?,
        };
        tracing::info!("Rings: {sizes}; the runtime holds {}", Bytes(chip.committed_bytes()));

        let spare = 1.0 - request.npu.as_ref().map_or(1.0, |npu| npu.memory_utilization);
        match chip.memory()? {
            Some((free, total)) => {
                plan.memory.free_bytes = free.saturating_sub((total as f64 * spare) as u64)
            }
            None if runtime.sim_context.is_none() && request.pages.is_none() => {
                refuse!(
                    "the runtime cannot tell how much memory card {card} has, so --num-kv-blocks is needed"
                )
            }
            None => {}
        }
        sizing::size_cache(request, &mut plan).or_refuse()?;
        Ok(Self { plan, bundle_fingerprint: bundle.fingerprint, chip, rings, dimensions, callables })
    }

    /// Loads the weights and makes the cache. `loaded` is told the size of each part of the weights, and later 0.
    pub fn load(
        self,
        model: &DecoderLoader,
        isa: Isa,
        loaded: &mut dyn FnMut(u64),
    ) -> Result<ProgramForward> {
        let Self { plan, mut chip, rings, dimensions, callables: [prefill, decode, top_k], .. } = self;
        let prefill = chip.register(prefill)?;
        let decode = chip.register(decode)?;
        let top_k = chip.register(top_k)?;
        let weights = weights::load(&chip, &dimensions, model, loaded)?;
        let state = State::new(&chip, &dimensions, plan.pages(), || loaded(0)).context(
            "cannot make the cache; a lower --num-kv-blocks or --npu-memory-utilization takes less",
        )?;
        let signature = Signature::new(&dimensions);
        let programs =
            Programs { chip, rings, dimensions, signature, prefill, decode, top_k, weights, state };
        Ok(ProgramForward::new(programs, isa))
    }
}
