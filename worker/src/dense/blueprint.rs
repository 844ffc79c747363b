//! A checked dense checkpoint, and how it becomes a model on a device.

use anyhow::{Result, ensure};
use pypto_kernels::lora::{Adapt, Slots};
use pypto_kernels::{CacheShape, Precision};
use pypto_proto::CacheGroup;

use super::adapters::{self, Adapters};
use super::{Config, Dense, Scratch, Shard, Tensors, Weights};
use crate::blueprint::{Blueprint, Order, Outline, Pool};
use crate::budget::Limits;
use crate::checkpoint::Checkpoint;

pub struct DenseBlueprint {
    pub config: Config,
    shard: Shard,
    pub tensors: Tensors,
    cache_precision: Precision,
    adapter_slots: Option<Slots>,
}

impl DenseBlueprint {
    pub fn new(config: Config, checkpoint: &mut Checkpoint, order: &Order) -> Result<Self> {
        ensure!(
            order.draft_passes == 0,
            "multi-token prediction needs a draft layer, and {:?} has none; --speculative-config \
             '{{\"method\":\"ngram\"}}' works with any model",
            config.architecture
        );
        let shard = Shard::new(&config, order.attention)?;
        let tensors = Tensors::take(checkpoint, &config, &shard, order.precision)?;
        checkpoint.warn_of_leftovers(Tensors::is_redundant);
        ensure!(
            order.adapter_slots.is_none() || !tensors.is_smoothed(),
            "--enable-lora cannot go with a smoothed checkpoint, whose layers take other inputs than an adapter was \
             trained on; use the unquantized checkpoint with --quantization w8a8"
        );
        let Order { cache_precision, adapter_slots, .. } = *order;
        Ok(Self { config, shard, tensors, cache_precision, adapter_slots })
    }

    fn cache_shape(&self, limits: &Limits) -> CacheShape {
        CacheShape {
            group: 0,
            layers: self.config.layers,
            heads: self.shard.heads,
            page_tokens: limits.page_tokens as usize,
            precision: self.cache_precision,
        }
    }
}

impl<D: Adapt> Blueprint<D> for DenseBlueprint {
    type Scratch = (Scratch<D>, Adapters<D>);
    type Model = Dense<D>;

    fn outline(&self) -> Outline {
        Outline {
            family: format!("{:?}", self.config.architecture),
            layers: self.config.layers,
            vocab: self.config.vocab,
            max_positions: self.config.max_positions,
            page_tokens: None,
            weight_bytes: self.tensors.linears().map(|fused| fused.bytes()).sum(),
            precisions: self.tensors.linears().map(|fused| fused.precision).collect(),
            modules: adapters::modules(&self.config, &self.shard),
        }
    }

    fn scratch(&self, device: &mut D, limits: &Limits) -> Result<Self::Scratch> {
        let (Self { config, shard, .. }, rows) = (self, limits.step_tokens as usize);
        Ok((
            Scratch::new(device, config, shard, rows)?,
            Adapters::new(device, config, shard, self.adapter_slots, rows)?,
        ))
    }

    fn pools(&self, device: &D, _: &Self::Scratch, limits: &Limits) -> Result<Vec<Pool>> {
        let group = CacheGroup { page_tokens: limits.page_tokens, ..CacheGroup::default() };
        Ok(vec![Pool { group, page_bytes: device.page_bytes(&self.cache_shape(limits))? }])
    }

    fn load(
        &self,
        device: &mut D,
        limits: &Limits,
        (scratch, adapters): Self::Scratch,
        loaded: &mut dyn FnMut(u64),
    ) -> Result<Dense<D>> {
        let (positions, fuses_gate) = (limits.sequence_tokens as usize, self.adapter_slots.is_none());
        let weights = Weights::load(device, &self.config, &self.tensors, positions, fuses_gate, loaded)?;
        Ok(Dense { weights, scratch, adapters, cache: None })
    }

    fn make_cache(
        &self,
        device: &mut D,
        model: &mut Dense<D>,
        limits: &Limits,
        pools: &[Pool],
    ) -> Result<()> {
        model.cache = None;
        model.cache = Some(device.new_cache(&self.cache_shape(limits), pools[0].group.pages as usize)?);
        Ok(())
    }
}
