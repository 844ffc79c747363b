//! A checked dense checkpoint, and how it becomes a model on a device.

use anyhow::{Result, ensure};
use pypto_kernels::{CacheShape, Device, Precision};
use pypto_proto::CacheGroup;

use super::{Config, Dense, Scratch, Shard, Tensors, Weights};
use crate::blueprint::{Blueprint, Order, Outline, Pool};
use crate::budget::Limits;
use crate::checkpoint::Checkpoint;

pub struct DenseBlueprint {
    pub config: Config,
    shard: Shard,
    pub tensors: Tensors,
    cache_precision: Precision,
}

impl DenseBlueprint {
    pub fn new(config: Config, checkpoint: &mut Checkpoint, order: &Order) -> Result<Self> {
        ensure!(
            order.draft_passes == 0,
            "multi-token prediction needs a draft layer, and {:?} has none; --speculative-config \
             '{{\"method\":\"ngram\"}}' works with any model",
            config.family
        );
        let shard = Shard::new(&config, order.attention)?;
        let tensors = Tensors::take(checkpoint, &config, &shard, order.precision)?;
        checkpoint.warn_of_leftovers(Tensors::is_redundant);
        Ok(Self { config, shard, tensors, cache_precision: order.cache_precision })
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

impl<D: Device> Blueprint<D> for DenseBlueprint {
    type Scratch = Scratch<D>;
    type Model = Dense<D>;

    fn outline(&self) -> Outline {
        Outline {
            family: format!("{:?}", self.config.family),
            layers: self.config.layers,
            vocab: self.config.vocab,
            max_positions: self.config.max_positions,
            page_tokens: None,
            weight_bytes: self.tensors.linears().map(|fused| fused.bytes()).sum(),
            precisions: self.tensors.linears().map(|fused| fused.precision).collect(),
        }
    }

    fn scratch(&self, device: &mut D, limits: &Limits) -> Result<Scratch<D>> {
        Ok(Scratch::new(device, &self.config, &self.shard, limits.step_tokens as usize)?)
    }

    fn pools(&self, device: &D, _: &Scratch<D>, limits: &Limits) -> Result<Vec<Pool>> {
        let group = CacheGroup { page_tokens: limits.page_tokens, ..CacheGroup::default() };
        Ok(vec![Pool { group, page_bytes: device.page_bytes(&self.cache_shape(limits))? }])
    }

    fn load(
        &self,
        device: &mut D,
        limits: &Limits,
        scratch: Scratch<D>,
        loaded: &mut dyn FnMut(u64),
    ) -> Result<Dense<D>> {
        let weights =
            Weights::load(device, &self.config, &self.tensors, limits.sequence_tokens as usize, loaded)?;
        Ok(Dense { weights, scratch, cache: None })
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
