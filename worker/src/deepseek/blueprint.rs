//! A checked DeepSeek V4 checkpoint, and how it becomes a model on a device.

use anyhow::{Result, ensure};
use pypto_kernels::Precision;
use pypto_kernels::deepseek::{Capacity, Deepseek, Shape, StoreShape};

use super::cache::{self, PAGE_TOKENS, Stores};
use super::config::{Config, LayerKind};
use super::tensors::{Tensors, Weight};
use super::weights::Weights;
use super::{DeepseekV4, Scratch};
use crate::blueprint::{Blueprint, Order, Outline, Pool};
use crate::budget::Limits;
use crate::checkpoint::Checkpoint;

pub const FAMILY: &str = "DeepSeek V4";

pub struct DeepseekBlueprint {
    config: Config,
    /// This rank's.
    shape: Shape,
    tensors: Tensors,
    cache_precision: Precision,
    /// How many times the draft layer runs in a step.
    draft_passes: u32,
    threads: usize,
}

impl DeepseekBlueprint {
    pub fn new(config: Config, checkpoint: &mut Checkpoint, order: &Order) -> Result<Self> {
        ensure!(order.adapter_slots.is_none(), "--enable-lora needs a dense model, and {FAMILY} is not one");
        let shape = config.shard(order.attention, order.experts)?;
        let mut tensors = Tensors::take(checkpoint, &config, &shape, order.attention, order.precision)?;
        let Order { cache_precision, draft_passes, threads, .. } = *order;
        ensure!(
            draft_passes == 0 || tensors.drafter.is_some(),
            "multi-token prediction needs the draft layer mtp.0, and this checkpoint has none that is supported; \
             the method \"ngram\" needs no such layer"
        );
        tensors.drafter.take_if(|_| draft_passes == 0);
        checkpoint.warn_of_leftovers(Tensors::is_redundant);
        Ok(Self { config, shape, tensors, cache_precision, draft_passes, threads })
    }

    /// For every layer that runs.
    fn stores<S>(
        &self,
        mut make: impl FnMut(&StoreShape) -> pypto_kernels::Result<S>,
    ) -> Result<Vec<Stores<S>>> {
        let kinds =
            self.config.layers.iter().copied().chain((self.draft_passes > 0).then_some(LayerKind::DRAFTER));
        kinds.map(|kind| Ok(Stores::new(&self.shape, kind, self.cache_precision, &mut make)?)).collect()
    }
}

impl<D: Deepseek> Blueprint<D> for DeepseekBlueprint {
    type Scratch = Scratch<D>;
    type Model = DeepseekV4<D>;

    fn outline(&self) -> Outline {
        Outline {
            family: FAMILY.into(),
            layers: self.config.layers.len(),
            vocab: self.config.vocab,
            max_positions: self.config.max_positions,
            page_tokens: Some(PAGE_TOKENS as u32),
            weight_bytes: self.tensors.weights().map(Weight::bytes).sum(),
            precisions: self.tensors.weights().map(|weight| weight.precision).collect(),
            modules: Vec::new(),
        }
    }

    fn scratch(&self, device: &mut D, limits: &Limits) -> Result<Scratch<D>> {
        let capacity = Capacity {
            step_tokens: limits.step_tokens as usize,
            sequences: limits.sequences as usize,
            sequence_tokens: (limits.sequence_tokens + self.draft_passes) as usize,
        };
        Ok(Scratch::new(device, &self.config, &self.shape, capacity)?)
    }

    fn pools(&self, device: &D, scratch: &Scratch<D>, limits: &Limits) -> Result<Vec<Pool>> {
        let groups = cache::groups(&self.shape, limits, self.draft_passes.saturating_sub(1));
        let mut pools = groups.map(|group| Pool { group, page_bytes: 0 });
        self.stores(|store| {
            pools[store.group].page_bytes += device.store_page_bytes(&scratch.work, store);
            Ok(())
        })?;
        Ok(pools.into())
    }

    fn load(
        &self,
        device: &mut D,
        _: &Limits,
        scratch: Scratch<D>,
        loaded: &mut dyn FnMut(u64),
    ) -> Result<DeepseekV4<D>> {
        let weights = Weights::load(device, &self.config, &self.shape, &self.tensors, self.threads, loaded)?;
        Ok(DeepseekV4 { weights, scratch, stores: Vec::new() })
    }

    fn make_cache(
        &self,
        device: &mut D,
        model: &mut DeepseekV4<D>,
        _: &Limits,
        pools: &[Pool],
    ) -> Result<()> {
        model.stores.clear();
        let work = &mut model.scratch.work;
        model.stores =
            self.stores(|store| device.new_store(work, store, pools[store.group].group.pages as usize))?;
        Ok(())
    }
}
