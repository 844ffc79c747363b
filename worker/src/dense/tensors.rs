//! Finds and checks every tensor of a dense model, and chooses this rank's part of each and its precision.

use anyhow::Result;
use pypto_kernels::{Matrix, Precision};

use super::config::{Architecture, Config};
use super::shard::Shard;
use crate::checkpoint::{Checkpoint, LinearTensors, NormTensors};

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";

/// The linear layers that a device runs as one.
pub struct Fused {
    parts: Vec<LinearTensors>,
    pub precision: Precision,
}

impl Fused {
    /// `wanted` is the precision asked for. Quantized weights stay so, unless it is the `f32` reference.
    fn new<const N: usize>(parts: [LinearTensors; N], wanted: Precision) -> Self {
        let stays_quantized = wanted == Precision::Bfloat16 && parts.iter().all(LinearTensors::is_quantized);
        Self { parts: parts.into(), precision: if stays_quantized { Precision::Int8 } else { wanted } }
    }

    /// Memory on the device.
    pub fn bytes(&self) -> u64 {
        self.parts.iter().map(LinearTensors::elements).sum::<u64>() * self.precision.bytes() as u64
    }

    pub fn matrices(&self) -> Result<Vec<Matrix>> {
        self.parts.iter().map(LinearTensors::matrix).collect()
    }
}

pub struct LayerTensors {
    pub attention_norm: NormTensors,
    pub qkv: Fused,
    pub head_norms: Option<(NormTensors, NormTensors)>,
    pub output: Fused,
    pub mlp_norm: NormTensors,
    pub gate_up: Fused,
    pub down: Fused,
}

pub struct Tensors {
    pub embedding: Fused,
    pub layers: Vec<LayerTensors>,
    pub norm: NormTensors,
    /// Absent when the head is tied to the embedding.
    pub head: Option<Fused>,
}

impl Tensors {
    pub fn take(
        checkpoint: &mut Checkpoint,
        config: &Config,
        shard: &Shard,
        wanted: Precision,
    ) -> Result<Self> {
        let table = [config.vocab, config.hidden];
        let shared = if config.tied { shared_table(checkpoint)? } else { None };
        // An embedding is only looked up, so quantizing gains no speed unless it is the head too.
        let embedding =
            if wanted == Precision::Int8 && shared.is_none() { Precision::Bfloat16 } else { wanted };
        Ok(Self {
            embedding: Fused::new(
                [checkpoint.linear(shared.unwrap_or(EMBEDDING), table, false)?.outputs(&shard.vocab)],
                embedding,
            ),
            layers: (0..config.layers)
                .map(|index| {
                    LayerTensors::take(checkpoint, config, shard, &format!("model.layers.{index}"), wanted)
                })
                .collect::<Result<_>>()?,
            norm: checkpoint.norm("model.norm", config.hidden)?,
            head: match shared {
                Some(_) => None,
                None => {
                    Some(Fused::new([checkpoint.linear(HEAD, table, false)?.outputs(&shard.vocab)], wanted))
                }
            },
        })
    }

    /// Whether checkpoints often hold a tensor of this name that the model has no use for.
    pub fn is_redundant(name: &str) -> bool {
        ["lm_head.weight", ".inv_freq", ".input_scale", "_zero_point"].iter().any(|end| name.ends_with(end))
    }

    /// Whether quantizing has moved part of the weights' range into the norms before them.
    pub fn is_smoothed(&self) -> bool {
        self.layers.iter().any(|layer| layer.attention_norm.bias.is_some() || layer.mlp_norm.bias.is_some())
    }

    pub fn linears(&self) -> impl Iterator<Item = &Fused> {
        let layers =
            self.layers.iter().flat_map(|layer| [&layer.qkv, &layer.output, &layer.gate_up, &layer.down]);
        layers.chain([&self.embedding]).chain(&self.head)
    }
}

/// The module that serves as both embedding and head, in a model whose config ties them. As in
/// transformers, two stored tables that differ stay apart: merging an adapter leaves such files.
fn shared_table(checkpoint: &Checkpoint) -> Result<Option<&'static str>> {
    Ok(match [EMBEDDING, HEAD].map(|module| checkpoint.stored(&format!("{module}.weight"))) {
        [Some(embedding), Some(head)] => embedding.equals(head)?.then_some(EMBEDDING),
        [None, Some(_)] => Some(HEAD),
        [_, None] => Some(EMBEDDING),
    })
}

impl LayerTensors {
    fn take(
        checkpoint: &mut Checkpoint,
        config: &Config,
        shard: &Shard,
        layer: &str,
        wanted: Precision,
    ) -> Result<Self> {
        let Config { hidden, inner, heads, .. } = *config;
        let (queries, keys) = (heads.query * heads.dim, heads.key_value * heads.dim);

        let mut attention = |name, shape| {
            checkpoint.linear(&format!("{layer}.self_attn.{name}"), shape, config.attention_bias)
        };
        let qkv = [
            attention("q_proj", [queries, hidden])?.outputs(&shard.queries),
            attention("k_proj", [keys, hidden])?.outputs(&shard.keys),
            attention("v_proj", [keys, hidden])?.outputs(&shard.keys),
        ];
        let output = [attention("o_proj", [hidden, queries])?.inputs(&shard.queries)];
        let mut mlp = |name, shape| checkpoint.linear(&format!("{layer}.mlp.{name}"), shape, config.mlp_bias);
        let gate_up = [
            mlp("gate_proj", [inner, hidden])?.outputs(&shard.inner),
            mlp("up_proj", [inner, hidden])?.outputs(&shard.inner),
        ];
        let down = [mlp("down_proj", [hidden, inner])?.inputs(&shard.inner)];
        let mut norm = |name, len| checkpoint.norm(&format!("{layer}.{name}"), len);

        Ok(Self {
            attention_norm: norm("input_layernorm", hidden)?,
            qkv: Fused::new(qkv, wanted),
            head_norms: match config.architecture {
                Architecture::Qwen3 => {
                    Some((norm("self_attn.q_norm", heads.dim)?, norm("self_attn.k_norm", heads.dim)?))
                }
                Architecture::Llama => None,
            },
            output: Fused::new(output, wanted),
            mlp_norm: norm("post_attention_layernorm", hidden)?,
            gate_up: Fused::new(gate_up, wanted),
            down: Fused::new(down, wanted),
        })
    }
}
