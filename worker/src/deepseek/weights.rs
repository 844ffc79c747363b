//! DeepSeek V4's weights on a device.

use std::io;

use anyhow::Result;
use pypto_kernels::Precision;
use pypto_kernels::deepseek::{
    CompressorWeights, ConnectionWeights, Deepseek, ExpertWeights, IndexerWeights, MixtureWeights, Routing,
    Shape,
};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::config::Config;
use super::tensors::{
    CompressorTensors, ConnectionTensors, DrafterTensors, ExitTensors, ExpertTensors, IndexerTensors,
    LayerTensors, RoutingTensor, Tensors, Weight,
};
use crate::checkpoint::Tensor;

/// A hyper-connection, and the norm of what it reads.
pub struct Reader<D: Deepseek> {
    pub connection: D::Connection,
    pub norm: D::Norm,
}

pub struct Layer<D: Deepseek> {
    pub attention_input: Reader<D>,
    pub query_down: D::Linear,
    pub query_norm: D::Norm,
    pub query_up: D::Linear,
    pub latent: D::Linear,
    pub latent_norm: D::Norm,
    pub compressor: Option<D::Compressor>,
    pub indexer: Option<(D::Compressor, D::Indexer)>,
    pub sinks: D::Sinks,
    pub output_groups: D::Grouped,
    pub output: D::Linear,
    pub mixture_input: Reader<D>,
    pub mixture: D::Mixture,
}

pub struct Drafter<D: Deepseek> {
    pub token_norm: D::Norm,
    pub token_projection: D::Linear,
    pub stream_norm: D::Norm,
    pub stream_projection: D::Linear,
    pub layer: Layer<D>,
    pub exit: Reader<D>,
    /// Absent if it shares the model's.
    pub head: Option<D::Linear>,
}

pub struct Weights<D: Deepseek> {
    pub embedding: D::Embedding,
    pub layers: Vec<Layer<D>>,
    pub exit: Reader<D>,
    pub head: D::Linear,
    pub drafter: Option<Drafter<D>>,
}

impl<D: Deepseek> Weights<D> {
    /// `loaded` is told the size of each part once it is on the device.
    pub fn load(
        device: &mut D,
        config: &Config,
        shape: &Shape,
        tensors: &Tensors,
        threads: usize,
        loaded: &mut dyn FnMut(u64),
    ) -> Result<Self> {
        let first_token = device.share().of(config.vocab).start;
        let embedding =
            device.load_embedding(&tensors.embedding.matrix()?, first_token, tensors.embedding.precision)?;
        loaded(tensors.embedding.bytes());
        let threads = ThreadPoolBuilder::new().num_threads(threads).build()?;
        let mut loader = Loader { device, shape, threads, loaded };
        let mut layers = Vec::new();
        for layer in &tensors.layers {
            layers.push(loader.layer(layer)?);
            tracing::info!(
                "DeepSeekV4 weight load progress: layer {}/{}",
                layers.len(),
                tensors.layers.len()
            );
        }
        Ok(Self {
            embedding,
            layers,
            exit: loader.exit(&tensors.exit)?,
            head: loader.linear(&tensors.head)?,
            drafter: tensors.drafter.as_ref().map(|drafter| loader.drafter(drafter)).transpose()?,
        })
    }
}

struct Loader<'a, D> {
    device: &'a mut D,
    shape: &'a Shape,
    /// For the scales of experts, which may take a pass over their weights.
    threads: ThreadPool,
    loaded: &'a mut dyn FnMut(u64),
}

impl<D: Deepseek> Loader<'_, D> {
    fn layer(&mut self, tensors: &LayerTensors) -> Result<Layer<D>> {
        let (sinks, groups) = (tensors.sinks.read()?, &tensors.output_groups);
        let layer = Layer {
            attention_input: self.reader(&tensors.attention_connection, &tensors.attention_norm)?,
            query_down: self.linear(&tensors.query_down)?,
            query_norm: self.norm(&tensors.query_norm)?,
            query_up: self.linear(&tensors.query_up)?,
            latent: self.linear(&tensors.latent)?,
            latent_norm: self.norm(&tensors.latent_norm)?,
            compressor: tensors.compressor.as_ref().map(|tensors| self.compressor(tensors)).transpose()?,
            indexer: tensors.indexer.as_ref().map(|tensors| self.indexer(tensors)).transpose()?,
            sinks: self.device.load_sinks(&sinks[self.device.share().of(sinks.len())])?,
            output_groups: self.device.load_grouped(self.shape, &groups.matrix()?, groups.precision)?,
            output: self.linear(&tensors.output)?,
            mixture_input: self.reader(&tensors.mixture_connection, &tensors.mixture_norm)?,
            mixture: self.mixture(tensors)?,
        };
        self.count([groups]);
        Ok(layer)
    }

    fn drafter(&mut self, tensors: &DrafterTensors) -> Result<Drafter<D>> {
        Ok(Drafter {
            token_norm: self.norm(&tensors.token_norm)?,
            token_projection: self.linear(&tensors.token_projection)?,
            stream_norm: self.norm(&tensors.stream_norm)?,
            stream_projection: self.linear(&tensors.stream_projection)?,
            layer: self.layer(&tensors.layer)?,
            exit: self.exit(&tensors.exit)?,
            head: tensors.head.as_ref().map(|head| self.linear(head)).transpose()?,
        })
    }

    fn exit(&mut self, tensors: &ExitTensors) -> Result<Reader<D>> {
        self.reader(&tensors.connection, &tensors.norm)
    }

    fn reader(
        &mut self,
        ConnectionTensors { mix, base, scales }: &ConnectionTensors,
        norm: &Tensor,
    ) -> Result<Reader<D>> {
        let weights = ConnectionWeights { mix: mix.matrix()?, base: base.read()?, scales: scales.read()? };
        let connection = self.device.load_connection(self.shape, &weights)?;
        self.count([mix]);
        Ok(Reader { connection, norm: self.norm(norm)? })
    }

    fn compressor(&mut self, tensors: &CompressorTensors) -> Result<D::Compressor> {
        let weights = CompressorWeights {
            content: tensors.content,
            ratio: tensors.ratio,
            values: tensors.values.matrix()?,
            scores: tensors.scores.matrix()?,
            precision: tensors.values.precision,
            position_bias: tensors.position_bias.decode(0..tensors.ratio)?,
            norm: tensors.norm.read()?,
        };
        let compressor = self.device.load_compressor(self.shape, &weights)?;
        self.count([&tensors.values, &tensors.scores]);
        Ok(compressor)
    }

    fn indexer(&mut self, tensors: &IndexerTensors) -> Result<(D::Compressor, D::Indexer)> {
        let IndexerTensors { compressor, query, head_weights } = tensors;
        let weights = IndexerWeights {
            query: (query.matrix()?, query.precision),
            head_weights: (head_weights.matrix()?, head_weights.precision),
        };
        let indexer = self.device.load_indexer(self.shape, &weights)?;
        self.count([query, head_weights]);
        Ok((self.compressor(compressor)?, indexer))
    }

    fn mixture(&mut self, tensors: &LayerTensors) -> Result<D::Mixture> {
        let LayerTensors { router, routing, experts, shared_expert, .. } = tensors;
        let expert = |[gate, up, down]: &ExpertTensors| -> io::Result<_> {
            Ok(ExpertWeights { gate: gate.matrix()?, up: up.matrix()?, down: down.matrix()? })
        };
        let weights = MixtureWeights {
            router: router.matrix()?,
            routing: match routing {
                RoutingTensor::ByToken(table) => Routing::ByToken(table.read_below(self.shape.experts)?),
                RoutingTensor::ByScore(bias) => Routing::ByScore(bias.read()?),
            },
            routed: self.threads.install(|| experts.par_iter().map(expert).collect::<io::Result<_>>())?,
            routed_precision: widest(experts.as_flattened()),
            shared: expert(shared_expert)?,
            shared_precision: widest(shared_expert),
        };
        let mixture = self.device.load_mixture(self.shape, &weights)?;
        self.count(experts.as_flattened().iter().chain(shared_expert).chain([router]));
        Ok(mixture)
    }

    fn norm(&mut self, weights: &Tensor) -> Result<D::Norm> {
        Ok(self.device.load_norm(&weights.read()?, self.shape.norm_epsilon)?)
    }

    fn linear(&mut self, weight: &Weight) -> Result<D::Linear> {
        let layer = self.device.load_linear(&[weight.matrix()?], weight.precision)?;
        self.count([weight]);
        Ok(layer)
    }

    fn count<'w>(&mut self, weights: impl IntoIterator<Item = &'w Weight>) {
        (self.loaded)(weights.into_iter().map(Weight::bytes).sum());
    }
}

/// Matrices that run as one product share a precision.
fn widest(weights: &[Weight]) -> Precision {
    weights
        .iter()
        .map(|weight| weight.precision)
        .max_by_key(|precision| precision.bytes())
        .expect("there is an expert")
}
