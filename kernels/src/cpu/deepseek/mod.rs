//! DeepSeek V4 on the CPU. Each row is worked out on its own and in one order, as in the dense kernels.

mod attention;
mod compressor;
mod exchange;
mod experts;
mod heads;
mod indexer;
mod rotation;
mod routing;
mod store;
mod streams;

use self::compressor::Compressor;
use self::experts::Mixture;
use self::indexer::Indexer;
use self::rotation::Angles;
use self::store::Store;
use self::streams::{Connection, Streams};
use super::batch::Batch;
use super::isa::with_simd;
use super::norm::Norm;
use super::pack::{Packed, Source};
use super::tile::LANES;
use super::{Cpu, Rows};
use crate::deepseek::{
    Attend, Capacity, CompressorWeights, ConnectionWeights, Deepseek, Index, IndexerWeights, MixtureWeights,
    Shape, StoreShape,
};
use crate::{Device, Error, Matrix, Precision, Result};

pub struct Workspace {
    shape: Shape,
    streams: Streams,
    window_angles: Angles,
    entry_angles: Angles,
    /// One for each thread.
    heads: Vec<heads::Scratch>,
    compressor: compressor::Scratch,
    indexer: indexer::Scratch,
    /// The outputs of one group of heads after another.
    grouped: Rows,
    experts: experts::Scratch,
}

impl Deepseek for Cpu {
    type Workspace = Workspace;
    type Store = Store;
    type Connection = Connection;
    type Compressor = Compressor;
    type Indexer = Indexer;
    type Sinks = Vec<f32>;
    type Grouped = std::sync::Arc<Packed>;
    type Mixture = Mixture;

    fn new_workspace(&mut self, shape: &Shape, capacity: Capacity) -> Result<Workspace> {
        let widths = [
            ("hidden_size", shape.hidden),
            ("head_dim", shape.head_dim),
            ("o_lora_rank", shape.group_width),
            ("index_head_dim", shape.index_dim),
            ("moe_intermediate_size", shape.expert_width),
        ];
        if let Some((key, width)) = widths.iter().find(|(_, width)| !width.is_multiple_of(LANES)) {
            let message = format!("the CPU back end needs {key} to be a multiple of {LANES}, not {width}");
            return Err(Error::Unsupported(message));
        }
        let tokens = capacity.step_tokens;
        Ok(Workspace {
            streams: Streams::new(self, shape, tokens)?,
            window_angles: Angles::new(&shape.window_rotary),
            entry_angles: Angles::new(&shape.entry_rotary),
            heads: (0..self.pool.threads()).map(|_| heads::Scratch::default()).collect(),
            compressor: compressor::Scratch::new(self, shape, tokens)?,
            indexer: indexer::Scratch::new(self, shape, tokens)?,
            grouped: self.new_rows(tokens * shape.groups, shape.group_width)?,
            experts: experts::Scratch::new(self, shape, tokens)?,
            shape: shape.clone(),
        })
    }

    fn store_page_bytes(&self, _: &Workspace, shape: &StoreShape) -> u64 {
        Store::page_bytes(shape) as u64
    }

    fn new_store(&mut self, _: &mut Workspace, shape: &StoreShape, pages: usize) -> Result<Store> {
        Store::new(shape, pages)
    }

    fn load_connection(&mut self, _: &Shape, weights: &ConnectionWeights) -> Result<Connection> {
        Connection::load(weights)
    }

    fn load_compressor(&mut self, shape: &Shape, weights: &CompressorWeights) -> Result<Compressor> {
        Compressor::load(self, shape, weights)
    }

    fn load_indexer(&mut self, _: &Shape, weights: &IndexerWeights) -> Result<Indexer> {
        Indexer::load(self, weights)
    }

    fn load_sinks(&mut self, sinks: &[f32]) -> Result<Vec<f32>> {
        Ok(sinks.to_vec())
    }

    fn load_grouped(&mut self, _: &Shape, weights: &Matrix, precision: Precision) -> Result<Self::Grouped> {
        self.pack(Source::Stacked(std::slice::from_ref(weights)), precision)
    }

    fn load_mixture(&mut self, _: &Shape, weights: &MixtureWeights) -> Result<Mixture> {
        Mixture::load(self, weights)
    }

    fn begin(&mut self, work: &mut Workspace, batch: &Batch) -> Result<()> {
        work.window_angles.fill(&mut self.pool, &batch.positions);
        work.entry_angles.fill(&mut self.pool, &batch.positions);
        Ok(())
    }

    fn fill_streams(&mut self, work: &mut Workspace, rows: &Rows) -> Result<()> {
        work.streams.fill(&mut self.pool, rows);
        Ok(())
    }

    fn keep_streams(&mut self, work: &mut Workspace, batch: &Batch) -> Result<()> {
        work.streams.keep(&batch.wanted);
        Ok(())
    }

    fn project_streams(
        &mut self,
        work: &mut Workspace,
        norm: &Norm,
        linear: &Self::Linear,
        added: &Rows,
    ) -> Result<()> {
        work.streams.project(self, norm, linear, added)
    }

    fn read_streams(&mut self, work: &mut Workspace, connection: &Connection, out: &mut Rows) -> Result<()> {
        with_simd!(self.isa, simd => work.streams.read(simd, &mut self.pool, &work.shape, connection, out));
        Ok(())
    }

    fn write_streams(&mut self, work: &mut Workspace, output: &Rows) -> Result<()> {
        with_simd!(self.isa, simd => work.streams.write(simd, &mut self.pool, output));
        Ok(())
    }

    fn compress(
        &mut self,
        work: &mut Workspace,
        batch: &Batch,
        compressor: &Compressor,
        input: &Rows,
        state: &mut Store,
        entries: &mut Store,
    ) -> Result<()> {
        compressor.record(self, &mut work.compressor, batch, input, state)?;
        with_simd!(self.isa, simd => compressor.pool(simd, &mut self.pool, work, batch, state, entries));
        Ok(())
    }

    fn index(&mut self, work: &mut Workspace, batch: &Batch, op: Index<Self>) -> Result<()> {
        indexer::index(self, work, batch, &op)
    }

    fn attend(
        &mut self,
        work: &mut Workspace,
        batch: &Batch,
        op: Attend<Self>,
        out: &mut Rows,
    ) -> Result<()> {
        with_simd!(self.isa, simd => attention::attend(simd, &mut self.pool, work, batch, op, out));
        Ok(())
    }

    fn project_groups(
        &mut self,
        work: &mut Workspace,
        layer: &Self::Grouped,
        input: &Rows,
        out: &mut Rows,
    ) -> Result<()> {
        let (groups, tokens, grouped) = (work.shape.groups, input.len(), &mut work.grouped);
        let blocks = input.blocks() / groups;
        let heads = |row: usize| &input.row(row % tokens)[row / tokens * blocks..][..blocks];
        self.multiply(layer, &vec![tokens; groups], &heads, grouped);
        self.pool.run_chunks(out.resize(tokens), groups * grouped.blocks(), |token, row| {
            for (group, part) in row.chunks_exact_mut(grouped.blocks()).enumerate() {
                part.copy_from_slice(grouped.row(group * tokens + token));
            }
        });
        Ok(())
    }

    fn mixture(
        &mut self,
        work: &mut Workspace,
        batch: &Batch,
        layer: &Mixture,
        input: &Rows,
        out: &mut Rows,
    ) -> Result<()> {
        layer.run(self, &work.shape, &mut work.experts, &batch.tokens, input, out)
    }
}
