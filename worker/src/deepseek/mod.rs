//! DeepSeek V4: the forward pass and the draft layer's, on any device.
//!
//! Ranks always share out the routed experts. Under tensor parallelism they also share out heads and the
//! vocabulary, and each keeps all the streams and the whole cache.

mod blueprint;
mod cache;
mod config;
mod tensors;
mod weights;

use std::ops::Range;

use pypto_kernels::Result;
use pypto_kernels::deepseek::{Attend, Capacity, Deepseek, Index, Shape};
use pypto_kernels::offload::Paged;

pub use self::blueprint::{DeepseekBlueprint, FAMILY};
use self::cache::{Compressed, Stores};
pub use self::config::{ARCHITECTURE, Config};
pub use self::tensors::{Tensors, Weight};
use self::weights::{Layer, Reader, Weights};
use crate::executor::Model;

pub struct DeepseekV4<D: Deepseek> {
    weights: Weights<D>,
    scratch: Scratch<D>,
    /// For each layer, and then the draft layer.
    stores: Vec<Stores<D::Store>>,
}

impl<D: Deepseek> Model<D> for DeepseekV4<D> {
    fn forward(&mut self, device: &mut D, batch: &D::Batch) -> Result<()> {
        let Self { weights, scratch, stores } = self;
        scratch.embed(device, batch, &weights.embedding)?;
        device.fill_streams(&mut scratch.work, &scratch.mixed)?;
        for (layer, stores) in weights.layers.iter().zip(stores) {
            scratch.layer(device, batch, layer, stores)?;
        }
        scratch.exit(device, batch, &weights.exit)
    }

    fn draft(&mut self, device: &mut D, batch: &D::Batch) -> Result<()> {
        let Self { weights, scratch, stores } = self;
        let drafter = weights.drafter.as_ref().expect("start-up has checked for it");
        scratch.embed(device, batch, &weights.embedding)?;
        let Scratch { work, mixed, input, output, .. } = scratch;
        device.add_norm(&drafter.token_norm, mixed, None, input)?;
        device.linear(&drafter.token_projection, input, output)?;
        device.project_streams(work, &drafter.stream_norm, &drafter.stream_projection, output)?;
        scratch.layer(device, batch, &drafter.layer, &mut stores[weights.layers.len()])?;
        scratch.exit(device, batch, &drafter.exit)?;
        device.keep_streams(&mut scratch.work, batch)
    }

    fn logits(&mut self, device: &mut D, rows: Range<usize>) -> Result<&D::Rows> {
        self.scratch.logits(device, &self.weights.head, rows)
    }

    fn draft_logits(&mut self, device: &mut D, rows: Range<usize>) -> Result<&D::Rows> {
        let own = self.weights.drafter.as_ref().and_then(|drafter| drafter.head.as_ref());
        self.scratch.logits(device, own.unwrap_or(&self.weights.head), rows)
    }

    fn cache(&mut self) -> Vec<D::Pages<'_>> {
        self.stores.iter_mut().flat_map(Stores::all).flat_map(Paged::pages).collect()
    }
}

/// The activations of the largest step.
pub struct Scratch<D: Deepseek> {
    work: D::Workspace,
    /// A sublayer's input before its norm, after it, and its output.
    mixed: D::Rows,
    input: D::Rows,
    output: D::Rows,
    raw_query: D::Rows,
    query: D::Rows,
    queries: D::Rows,
    raw_latent: D::Rows,
    latent: D::Rows,
    attended: D::Rows,
    grouped: D::Rows,
    /// For this rank's part of the vocabulary.
    logits: D::Rows,
}

impl<D: Deepseek> Scratch<D> {
    fn new(device: &mut D, config: &Config, shape: &Shape, capacity: Capacity) -> Result<Self> {
        let work = device.new_workspace(shape, capacity)?;
        let logits = device.new_rows(D::LOGIT_ROWS, device.share().of(config.vocab).len())?;
        let mut rows = |width| device.new_rows(capacity.step_tokens, width);
        Ok(Self {
            work,
            mixed: rows(shape.hidden)?,
            input: rows(shape.hidden)?,
            output: rows(shape.hidden)?,
            raw_query: rows(config.query_rank)?,
            query: rows(config.query_rank)?,
            queries: rows(shape.heads * shape.head_dim)?,
            raw_latent: rows(shape.head_dim)?,
            latent: rows(shape.head_dim)?,
            attended: rows(shape.heads * shape.head_dim)?,
            grouped: rows(shape.groups * shape.group_width)?,
            logits,
        })
    }

    /// Starts a pass, with its embeddings in `mixed`.
    fn embed(&mut self, device: &mut D, batch: &D::Batch, table: &D::Embedding) -> Result<()> {
        device.begin(&mut self.work, batch)?;
        device.embed(table, batch, &mut self.mixed)?;
        device.all_reduce(&mut self.mixed)
    }

    fn layer(
        &mut self,
        device: &mut D,
        batch: &D::Batch,
        layer: &Layer<D>,
        stores: &mut Stores<D::Store>,
    ) -> Result<()> {
        self.read(device, &layer.attention_input)?;
        self.attention(device, batch, layer, stores)?;
        device.write_streams(&mut self.work, &self.output)?;

        self.read(device, &layer.mixture_input)?;
        device.mixture(&mut self.work, batch, &layer.mixture, &self.input, &mut self.output)?;
        device.write_streams(&mut self.work, &self.output)
    }

    /// From the streams to `input`.
    fn read(&mut self, device: &mut D, reader: &Reader<D>) -> Result<()> {
        device.read_streams(&mut self.work, &reader.connection, &mut self.mixed)?;
        device.add_norm(&reader.norm, &mut self.mixed, None, &mut self.input)
    }

    /// From `input` to `output`.
    fn attention(
        &mut self,
        device: &mut D,
        batch: &D::Batch,
        layer: &Layer<D>,
        stores: &mut Stores<D::Store>,
    ) -> Result<()> {
        let Self {
            work,
            input,
            output,
            raw_query,
            query,
            queries,
            raw_latent,
            latent,
            attended,
            grouped,
            ..
        } = self;
        device.linear(&layer.query_down, input, raw_query)?;
        device.add_norm(&layer.query_norm, raw_query, None, query)?; // [tokens, query rank]
        device.linear(&layer.query_up, query, queries)?; // [tokens, heads * head dim]
        device.linear(&layer.latent, input, raw_latent)?;
        device.add_norm(&layer.latent_norm, raw_latent, None, latent)?; // [tokens, head dim]

        if let Some((compressor, Compressed { state, entries })) =
            layer.compressor.as_ref().zip(stores.attention.as_mut())
        {
            device.compress(work, batch, compressor, input, state, entries)?;
        }
        if let Some(((compressor, indexer), Compressed { state, entries })) =
            layer.indexer.as_ref().zip(stores.indexer.as_mut())
        {
            device.compress(work, batch, compressor, input, state, entries)?;
            device.index(work, batch, Index { indexer, input, query, keys: entries })?;
        }
        let entries = stores.attention.as_ref().map(|compressed| &compressed.entries);
        let op = Attend { queries, latent, sinks: &layer.sinks, window: &mut stores.window, entries };
        device.attend(work, batch, op, attended)?;

        device.project_groups(work, &layer.output_groups, attended, grouped)?;
        device.linear(&layer.output, grouped, output)?;
        device.all_reduce(output)
    }

    /// Leaves the head's input for the wanted rows in `input`. The streams stay, for the draft layer.
    fn exit(&mut self, device: &mut D, batch: &D::Batch, reader: &Reader<D>) -> Result<()> {
        self.read(device, reader)?;
        device.keep_wanted(&mut self.input, batch)
    }

    fn logits(&mut self, device: &mut D, head: &D::Linear, rows: Range<usize>) -> Result<&D::Rows> {
        device.copy_rows(&self.input, rows, &mut self.output)?;
        device.linear(head, &self.output, &mut self.logits)?;
        Ok(&self.logits)
    }
}
