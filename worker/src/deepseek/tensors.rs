//! Finds and checks every tensor of DeepSeek V4, and chooses this rank's part of each and its precision.

use std::io;
use std::ops::Range;

use anyhow::Result;
use pypto_kernels::deepseek::{Content, FINE_RATIO, Shape};
use pypto_kernels::{Matrix, Precision, Share};

use super::config::{Config, LayerKind};
use crate::checkpoint::{Checkpoint, Indices, Scaled, Tensor};

const DRAFTER: &str = "mtp.0.";

/// A matrix, and the precision that a device will hold it in.
#[derive(Clone)]
pub struct Weight {
    pub source: Scaled,
    pub precision: Precision,
}

impl Weight {
    pub fn matrix(&self) -> io::Result<Matrix> {
        self.source.matrix(self.precision)
    }

    /// Memory on the device.
    pub fn bytes(&self) -> u64 {
        self.source.elements() * self.precision.bytes() as u64
    }

    fn outputs(self, rows: Range<usize>) -> Self {
        Self { source: self.source.outputs(rows), ..self }
    }
}

pub struct ConnectionTensors {
    pub mix: Weight,
    pub base: Tensor,
    pub scales: Tensor,
}

pub struct CompressorTensors {
    pub content: Content,
    pub ratio: usize,
    pub values: Weight,
    pub scores: Weight,
    pub position_bias: Scaled,
    pub norm: Tensor,
}

pub struct IndexerTensors {
    pub compressor: CompressorTensors,
    pub query: Weight,
    pub head_weights: Weight,
}

pub enum RoutingTensor {
    ByToken(Indices),
    ByScore(Tensor),
}

/// Gate, up and down.
pub type ExpertTensors = [Weight; 3];

pub struct LayerTensors {
    pub attention_connection: ConnectionTensors,
    pub attention_norm: Tensor,
    pub query_down: Weight,
    pub query_norm: Tensor,
    pub query_up: Weight,
    pub latent: Weight,
    pub latent_norm: Tensor,
    /// Of all heads.
    pub sinks: Tensor,
    pub output_groups: Weight,
    pub output: Weight,
    pub compressor: Option<CompressorTensors>,
    pub indexer: Option<IndexerTensors>,

    pub mixture_connection: ConnectionTensors,
    pub mixture_norm: Tensor,
    pub router: Weight,
    pub routing: RoutingTensor,
    /// This rank's own.
    pub experts: Vec<ExpertTensors>,
    pub shared_expert: ExpertTensors,
}

/// What turns streams into the head's input.
pub struct ExitTensors {
    pub connection: ConnectionTensors,
    pub norm: Tensor,
}

pub struct DrafterTensors {
    pub token_norm: Tensor,
    pub token_projection: Weight,
    pub stream_norm: Tensor,
    pub stream_projection: Weight,
    pub layer: LayerTensors,
    pub exit: ExitTensors,
    /// msModelSlim folds each last norm into a head of its own. Other checkpoints share one.
    pub head: Option<Weight>,
}

pub struct Tensors {
    pub embedding: Weight,
    pub layers: Vec<LayerTensors>,
    pub exit: ExitTensors,
    pub head: Weight,
    /// Checked whenever the checkpoint has it.
    pub drafter: Option<DrafterTensors>,
}

impl Tensors {
    /// `wanted` is the precision asked for, and `share` this rank's part of the heads and the vocabulary.
    pub fn take(
        checkpoint: &mut Checkpoint,
        config: &Config,
        shard: &Shape,
        share: Share,
        wanted: Precision,
    ) -> Result<Self> {
        let has_drafter = config.has_drafter && checkpoint.leftovers().any(|name| name.starts_with(DRAFTER));
        let own_experts = shard.expert_share.of(shard.experts);
        let mut taker = Taker { checkpoint, config, share, own_experts, wanted };
        let (table, vocab) = ([config.vocab, shard.hidden], share.of(config.vocab));
        Ok(Self {
            embedding: taker.floats("embed.weight", table)?.outputs(vocab.clone()),
            layers: (config.layers.iter().enumerate())
                .map(|(index, &kind)| taker.layer(&format!("layers.{index}."), kind))
                .collect::<Result<_>>()?,
            exit: taker.exit("")?,
            head: taker.floats("head.weight", table)?.outputs(vocab),
            drafter: has_drafter.then(|| taker.drafter()).transpose()?,
        })
    }

    /// Whether checkpoints often hold a tensor of this name that the model has no use for.
    pub fn is_redundant(name: &str) -> bool {
        name.starts_with("mtp.") || name.ends_with(".weight_offset")
    }

    pub fn weights(&self) -> impl Iterator<Item = &Weight> {
        let drafter = self.drafter.iter().flat_map(DrafterTensors::weights);
        let layers = self.layers.iter().flat_map(LayerTensors::weights);
        layers.chain(drafter).chain([&self.embedding, &self.exit.connection.mix, &self.head])
    }
}

impl DrafterTensors {
    pub fn weights(&self) -> impl Iterator<Item = &Weight> {
        self.layer.weights().chain(&self.head).chain([
            &self.token_projection,
            &self.stream_projection,
            &self.exit.connection.mix,
        ])
    }
}

impl LayerTensors {
    pub fn weights(&self) -> impl Iterator<Item = &Weight> {
        let compressors =
            self.compressor.iter().chain(self.indexer.iter().map(|indexer| &indexer.compressor));
        [&self.query_down, &self.query_up, &self.latent, &self.output_groups, &self.output]
            .into_iter()
            .chain(compressors.flat_map(|compressor| [&compressor.values, &compressor.scores]))
            .chain(self.indexer.iter().flat_map(|indexer| [&indexer.query, &indexer.head_weights]))
            .chain([&self.attention_connection.mix, &self.mixture_connection.mix, &self.router])
            .chain(self.experts.iter().chain([&self.shared_expert]).flatten())
    }
}

struct Taker<'a> {
    checkpoint: &'a mut Checkpoint,
    config: &'a Config,
    share: Share,
    own_experts: Range<usize>,
    wanted: Precision,
}

impl Taker<'_> {
    fn exact(&mut self, name: &str, shape: [usize; 2]) -> Result<Weight> {
        Ok(Weight { source: self.checkpoint.scaled(name, shape)?, precision: Precision::Float32 })
    }

    /// One of the matrices that W8A8 leaves in BF16.
    fn floats(&mut self, name: &str, shape: [usize; 2]) -> Result<Weight> {
        let precision = if self.wanted == Precision::Int8 { Precision::Bfloat16 } else { self.wanted };
        Ok(Weight { precision, ..self.exact(name, shape)? })
    }

    /// One that it quantizes. Quantized weights stay so, unless it is the `f32` reference.
    fn integers(&mut self, name: &str, shape: [usize; 2]) -> Result<Weight> {
        let source = self.checkpoint.scaled(name, shape)?;
        let stays_quantized = self.wanted == Precision::Bfloat16 && source.is_int8();
        Ok(Weight { source, precision: if stays_quantized { Precision::Int8 } else { self.wanted } })
    }

    fn norm(&mut self, module: &str, len: usize) -> Result<Tensor> {
        self.checkpoint.vector(&format!("{module}.weight"), len)
    }

    fn connection(&mut self, name: &str, factors: usize, parts: usize) -> Result<ConnectionTensors> {
        let Shape { streams, hidden, .. } = self.config.shape;
        Ok(ConnectionTensors {
            mix: self.exact(&format!("{name}_fn"), [factors, streams * hidden])?,
            base: self.checkpoint.vector(&format!("{name}_base"), factors)?,
            scales: self.checkpoint.vector(&format!("{name}_scale"), parts)?,
        })
    }

    fn exit(&mut self, prefix: &str) -> Result<ExitTensors> {
        Ok(ExitTensors {
            connection: self.connection(&format!("{prefix}hc_head"), self.config.shape.streams, 1)?,
            norm: self.norm(&format!("{prefix}norm"), self.config.shape.hidden)?,
        })
    }

    fn drafter(&mut self) -> Result<DrafterTensors> {
        let (hidden, vocab) = (self.config.shape.hidden, self.config.vocab);
        let head = self
            .checkpoint
            .is_msmodelslim()
            .then(|| self.floats(&format!("{DRAFTER}head.weight"), [vocab, hidden]));
        Ok(DrafterTensors {
            token_norm: self.norm(&format!("{DRAFTER}enorm"), hidden)?,
            token_projection: self.integers(&format!("{DRAFTER}e_proj.weight"), [hidden, hidden])?,
            stream_norm: self.norm(&format!("{DRAFTER}hnorm"), hidden)?,
            stream_projection: self.integers(&format!("{DRAFTER}h_proj.weight"), [hidden, hidden])?,
            layer: self.layer(DRAFTER, LayerKind::DRAFTER)?,
            exit: self.exit(DRAFTER)?,
            head: head.transpose()?.map(|head| head.outputs(self.share.of(vocab))),
        })
    }

    fn layer(&mut self, prefix: &str, kind: LayerKind) -> Result<LayerTensors> {
        let Config { ref shape, vocab, query_rank, .. } = *self.config;
        let Shape { hidden, streams, heads, head_dim, groups, experts, .. } = *shape;
        let (queries, grouped, factors) =
            (heads * head_dim, groups * shape.group_width, (2 + streams) * streams);
        let name = |rest: &str| format!("{prefix}{rest}");

        let mut routed = Vec::with_capacity(self.own_experts.len());
        for index in 0..experts {
            let expert = self.expert(&format!("{prefix}ffn.experts.{index}"))?;
            routed.extend(self.own_experts.contains(&index).then_some(expert));
        }
        let output = self.integers(&name("attn.wo_b.weight"), [hidden, grouped])?;
        Ok(LayerTensors {
            attention_connection: self.connection(&name("hc_attn"), factors, 3)?,
            attention_norm: self.norm(&name("attn_norm"), hidden)?,
            query_down: self.floats(&name("attn.wq_a.weight"), [query_rank, hidden])?,
            query_norm: self.norm(&name("attn.q_norm"), query_rank)?,
            query_up: self
                .integers(&name("attn.wq_b.weight"), [queries, query_rank])?
                .outputs(self.share.of(queries)),
            latent: self.floats(&name("attn.wkv.weight"), [head_dim, hidden])?,
            latent_norm: self.norm(&name("attn.kv_norm"), head_dim)?,
            sinks: self.checkpoint.vector(&name("attn.attn_sink"), heads)?,
            output_groups: self
                .floats(&name("attn.wo_a.weight"), [grouped, queries / groups])?
                .outputs(self.share.of(grouped)),
            output: Weight { source: output.source.inputs(self.share.of(grouped)), ..output },
            compressor: (kind.ratio)
                .map(|ratio| self.compressor(&name("attn.compressor"), Content::Entries, ratio, head_dim))
                .transpose()?,
            indexer: (kind.ratio == Some(FINE_RATIO))
                .then(|| self.indexer(&name("attn.indexer")))
                .transpose()?,

            mixture_connection: self.connection(&name("hc_ffn"), factors, 3)?,
            mixture_norm: self.norm(&name("ffn_norm"), hidden)?,
            router: self.exact(&name("ffn.gate.weight"), [experts, hidden])?,
            routing: if kind.routes_by_token {
                let table = [vocab, shape.experts_per_token];
                RoutingTensor::ByToken(self.checkpoint.indices(&name("ffn.gate.tid2eid"), table)?)
            } else {
                RoutingTensor::ByScore(self.checkpoint.vector(&name("ffn.gate.bias"), experts)?)
            },
            experts: routed,
            shared_expert: self.expert(&name("ffn.shared_experts"))?,
        })
    }

    fn compressor(
        &mut self,
        module: &str,
        content: Content,
        ratio: usize,
        dim: usize,
    ) -> Result<CompressorTensors> {
        let (width, hidden) = (if ratio == FINE_RATIO { 2 * dim } else { dim }, self.config.shape.hidden);
        Ok(CompressorTensors {
            content,
            ratio,
            values: self.floats(&format!("{module}.wkv.weight"), [width, hidden])?,
            scores: self.floats(&format!("{module}.wgate.weight"), [width, hidden])?,
            position_bias: self.checkpoint.scaled(&format!("{module}.ape"), [ratio, width])?,
            norm: self.norm(&format!("{module}.norm"), dim)?,
        })
    }

    fn indexer(&mut self, module: &str) -> Result<IndexerTensors> {
        let Shape { hidden, index_heads, index_dim, .. } = self.config.shape;
        Ok(IndexerTensors {
            compressor: self.compressor(
                &format!("{module}.compressor"),
                Content::Keys,
                FINE_RATIO,
                index_dim,
            )?,
            query: self.integers(
                &format!("{module}.wq_b.weight"),
                [index_heads * index_dim, self.config.query_rank],
            )?,
            head_weights: self.floats(&format!("{module}.weights_proj.weight"), [index_heads, hidden])?,
        })
    }

    fn expert(&mut self, module: &str) -> Result<ExpertTensors> {
        let Shape { hidden, expert_width, .. } = self.config.shape;
        Ok([
            self.integers(&format!("{module}.w1.weight"), [expert_width, hidden])?,
            self.integers(&format!("{module}.w3.weight"), [expert_width, hidden])?,
            self.integers(&format!("{module}.w2.weight"), [hidden, expert_width])?,
        ])
    }
}
