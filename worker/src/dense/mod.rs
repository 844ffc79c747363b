//! Qwen3 and Llama: the forward pass, on any device. Each rank computes its own heads and MLP channels,
//! and all keep the whole residual stream.

mod adapters;
mod blueprint;
mod config;
mod shard;
mod tensors;
mod weights;

use std::ops::Range;

use pypto_kernels::lora::{Adapt, Among};
use pypto_kernels::offload::Paged;
use pypto_kernels::{Attention, Device, Result};
use pypto_proto::AdapterChanges;

use self::adapters::{Adapters, Site};
pub use self::blueprint::DenseBlueprint;
pub use self::config::{Architecture, Config};
pub use self::shard::Shard;
pub use self::tensors::{LayerTensors, Tensors};
pub use self::weights::Weights;
use crate::executor::Model;

/// The activations of the largest step.
pub struct Scratch<D: Device> {
    residual: D::Rows,
    normed: D::Rows,
    /// A sublayer's output, waiting to be added to the residual.
    delta: D::Rows,
    angles: D::Rows,
    qkv: D::Rows,
    attended: D::Rows,
    inner: D::Rows,
    /// For this rank's part of the vocabulary.
    logits: D::Rows,
}

impl<D: Device> Scratch<D> {
    pub fn new(device: &mut D, config: &Config, shard: &Shard, step_tokens: usize) -> Result<Self> {
        let heads = shard.heads;
        Ok(Self {
            residual: device.new_rows(step_tokens, config.hidden)?,
            normed: device.new_rows(step_tokens, config.hidden)?,
            delta: device.new_rows(step_tokens, config.hidden)?,
            angles: device.new_angles(step_tokens, heads.dim)?,
            qkv: device.new_rows(step_tokens, (heads.query + 2 * heads.key_value) * heads.dim)?,
            attended: device.new_rows(step_tokens, heads.query * heads.dim)?,
            inner: device.new_rows(step_tokens, shard.inner.len())?,
            logits: device.new_rows(D::LOGIT_ROWS, shard.vocab.len())?,
        })
    }
}

pub struct Dense<D: Adapt> {
    weights: Weights<D>,
    scratch: Scratch<D>,
    adapters: Adapters<D>,
    cache: Option<D::Cache>,
}

impl<D: Adapt> Model<D> for Dense<D> {
    fn forward(&mut self, device: &mut D, batch: &D::Batch) -> Result<()> {
        let Scratch { residual, normed, delta, angles, qkv, attended, inner, .. } = &mut self.scratch;
        let (cache, adapters) = (self.cache.as_mut().expect("start-up has made it"), &mut self.adapters);
        device.embed(&self.weights.embedding, batch, residual)?; // [tokens, hidden]
        device.all_reduce(residual)?;
        device.angles(&self.weights.rotary, batch, angles)?;
        adapters.select(device, batch, Among::All)?;

        for (index, layer) in self.weights.layers.iter().enumerate() {
            device.add_norm(&layer.attention_norm, residual, (index > 0).then_some(delta), normed)?;
            adapters.linear(device, (index, Site::Qkv), &layer.qkv, normed, qkv)?;
            let head_norms = layer.head_norms.as_ref().map(|(query, key)| (query, key));
            // The last layer completes the cache. What remains matters only to rows whose logits are wanted.
            let wanted_only = index + 1 == self.weights.layers.len();
            let op = Attention { layer: index, qkv, head_norms, angles, batch, wanted_only };
            device.attention(op, cache, attended)?;
            if wanted_only {
                device.keep_wanted(attended, batch)?;
                device.keep_wanted(residual, batch)?; // [wanted, hidden]
                adapters.select(device, batch, Among::Wanted)?;
            }
            adapters.linear(device, (index, Site::Output), &layer.output, attended, delta)?;
            device.all_reduce(delta)?;

            device.add_norm(&layer.mlp_norm, residual, Some(delta), normed)?;
            adapters.linear(device, (index, Site::GateUp), &layer.gate_up, normed, inner)?;
            adapters.linear(device, (index, Site::Down), &layer.down, inner, delta)?;
            device.all_reduce(delta)?;
        }
        device.add_norm(&self.weights.norm, residual, Some(delta), normed)
    }

    fn logits(&mut self, device: &mut D, rows: Range<usize>) -> Result<&D::Rows> {
        let Scratch { normed, delta: selected, logits, .. } = &mut self.scratch;
        device.copy_rows(normed, rows, selected)?;
        device.linear(&self.weights.head, selected, logits)?; // [rows, this rank's vocab]
        Ok(logits)
    }

    fn cache(&mut self) -> Vec<D::Pages<'_>> {
        self.cache.iter_mut().flat_map(Paged::pages).collect()
    }

    fn forget_adapters(&mut self) {
        self.adapters.forget();
    }

    fn change_adapters(&mut self, device: &mut D, changes: AdapterChanges) -> anyhow::Result<()> {
        self.adapters.change(device, changes)
    }

    fn assign_adapters(&mut self, device: &mut D, slots: &[Option<usize>], wanted: &[usize]) {
        self.adapters.assign(device, slots, wanted);
    }
}
