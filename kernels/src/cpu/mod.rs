//! The CPU device.
//!
//! A row's results are bit-identical whatever else is in its batch, however its sequence was cut
//! into steps, and on any number of threads. That holds for one instruction set, precision and
//! number of ranks, because threads divide the outputs among them and never the terms of a sum.

#![allow(unsafe_code, reason = "SIMD intrinsics, and threads and ranks that write to one buffer")]
#![allow(clippy::needless_range_loop, reason = "register tiles read best as indexed loops")]

mod attention;
mod batch;
mod cache;
mod deepseek;
mod disjoint;
mod group;
mod heads;
mod isa;
mod linear;
mod logits;
mod lora;
mod math;
mod memory;
mod mix;
mod norm;
mod numa;
mod offload;
mod pack;
mod peak;
mod pool;
mod prefetch;
mod product;
mod rows;
mod softmax;
mod staging;
mod tile;

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::attention::Cache;
use self::batch::Batch;
use self::cache::Layout;
use self::group::Group;
pub use self::isa::Isa;
use self::isa::with_simd;
use self::norm::Norm;
pub use self::numa::confine_to_node;
use self::pack::{Packed, Source};
use self::pool::Pool;
pub use self::rows::Rows;
use self::staging::{Input, Staging};
use self::tile::with_weight;
use crate::{CacheShape, Device, Logits, Matrix, Precision, Result, Rotary, Share, Span, Want};

/// How long a waiting thread polls before it sleeps. It covers the gap between two decode steps.
const SPIN: Duration = Duration::from_micros(300);

/// Ranks finish unevenly whenever one loses its core, and waking a sleeper would add to the delay.
const GROUP_SPIN: Duration = Duration::from_millis(5);

pub struct Setup {
    pub isa: Isa,
    pub threads: usize,
    /// Threads outnumber cores, so one that waits should give up its core at once.
    pub crowded: bool,
    pub memory_bytes: u64,
    pub group: Option<Peers>,
}

/// The ranks that share a model.
pub struct Peers {
    /// It starts empty, and all of them map it.
    pub memory: File,
    pub share: Share,
    /// Each has rows of its own, so they meet only in expert layers.
    pub lanes: bool,
}

pub struct Cpu {
    isa: Isa,
    pool: Pool,
    share: Share,
    /// With the ranks that have the same rows, or with the other lanes.
    group: Option<Group>,
    lanes: Option<Group>,
    /// Large enough for any `Rows` made so far.
    staging: Staging,
    rows_bytes: usize,
    /// Whole rows of logits, from all ranks.
    gathered: Rows,
    memory_bytes: u64,
}

pub struct Embedding {
    table: Arc<Packed>,
    first_token: usize,
}

impl Cpu {
    pub fn open(Setup { isa, threads, crowded, memory_bytes, group }: Setup) -> Result<Self> {
        let (spin, group_spin) = if crowded { Default::default() } else { (SPIN, GROUP_SPIN) };
        let (lanes, group) =
            if group.as_ref().is_some_and(|peers| peers.lanes) { (group, None) } else { (None, group) };
        let join = |peers: Peers| Group::join(&peers.memory, peers.share, group_spin);
        Ok(Self {
            isa,
            pool: Pool::new(threads, spin)?,
            share: group.as_ref().map_or(Share::WHOLE, |peers| peers.share),
            group: group.map(join).transpose()?,
            lanes: lanes.map(join).transpose()?,
            staging: Staging::new(0)?,
            rows_bytes: 0,
            gathered: Rows::new(0, 0)?,
            memory_bytes,
        })
    }

    /// A rank that has the machine to itself.
    pub fn new(isa: Isa, threads: usize) -> Result<Self> {
        let crowded = threads > std::thread::available_parallelism()?.get();
        Self::open(Setup { isa, threads, crowded, memory_bytes: u64::MAX, group: None })
    }

    /// Part `i` of `layer` takes the next `counts[i]` rows of `input`.
    fn multiply(&mut self, layer: &Packed, counts: &[usize], input: Input, out: &mut Rows) {
        with_simd!(self.isa, simd => with_weight!(layer.precision, W => {
            linear::linear::<_, W>(simd, &mut self.pool, &mut self.staging, layer, counts, input, out);
        }));
    }

    fn pack(&mut self, source: Source, precision: Precision) -> Result<Arc<Packed>> {
        with_simd!(self.isa, simd => Packed::new(simd, &mut self.pool, source, precision)).map(Arc::new)
    }
}

impl Device for Cpu {
    type Rows = Rows;
    type Linear = Arc<Packed>;
    type Embedding = Embedding;
    type Norm = Norm;
    type Rotary = Rotary;
    type Cache = Cache;
    type Batch = Batch;

    /// By then the head is bound by arithmetic, so reading its weights again costs little.
    const LOGIT_ROWS: usize = 32;

    fn describe(&self) -> String {
        format!("cpu, {} kernels, threads: {}", self.isa.name(), self.pool.threads())
    }

    fn share(&self) -> Share {
        self.share
    }

    fn free_bytes(&mut self) -> Result<u64> {
        Ok(self.memory_bytes)
    }

    fn scratch_bytes(&self) -> u64 {
        (self.rows_bytes + self.staging.bytes()) as u64
    }

    fn page_bytes(&self, shape: &CacheShape) -> Result<u64> {
        Ok(Layout::new(shape)?.page_bytes() as u64)
    }

    fn new_rows(&mut self, capacity: usize, width: usize) -> Result<Rows> {
        let rows = Rows::new(capacity, width)?;
        self.rows_bytes += rows.bytes();
        if self.staging.bytes() < rows.bytes() {
            self.staging = Staging::new(rows.bytes())?;
        }
        Ok(rows)
    }

    fn new_cache(&mut self, shape: &CacheShape, pages: usize) -> Result<Cache> {
        Cache::new(Layout::new(shape)?, pages, self.pool.threads())
    }

    fn load_linear(&mut self, parts: &[Matrix], precision: Precision) -> Result<Self::Linear> {
        self.pack(Source::Stacked(parts), precision)
    }

    fn load_gated(&mut self, gate: &Matrix, up: &Matrix, precision: Precision) -> Result<Self::Linear> {
        self.pack(Source::Gated(gate, up), precision)
    }

    fn load_embedding(&mut self, table: &Matrix, first: usize, precision: Precision) -> Result<Embedding> {
        Ok(Embedding { table: self.load_linear(std::slice::from_ref(table), precision)?, first_token: first })
    }

    fn tied_head(&mut self, embedding: &Embedding) -> Result<Self::Linear> {
        Ok(Arc::clone(&embedding.table))
    }

    fn shift_norm(&mut self, norm: &mut Norm, bias: &[f32]) -> Result<()> {
        norm.shift(bias);
        Ok(())
    }

    fn load_norm(&mut self, weights: &[f32], epsilon: f32) -> Result<Norm> {
        Ok(Norm::new(weights, epsilon))
    }

    fn load_rotary(&mut self, rotary: &Rotary, _positions: usize) -> Result<Rotary> {
        Ok(rotary.clone())
    }

    fn upload(&mut self, spans: &[Span], wanted: &[usize], batch: &mut Batch) -> Result<()> {
        batch.fill(spans, wanted);
        Ok(())
    }

    fn embed(&mut self, embedding: &Embedding, batch: &Batch, out: &mut Rows) -> Result<()> {
        let Embedding { table, first_token } = embedding;
        assert_eq!(out.width(), table.inputs);
        let blocks = out.blocks();
        self.pool.run_chunks(out.resize(batch.tokens.len()), blocks, |row, out| {
            match (batch.tokens[row] as usize)
                .checked_sub(*first_token)
                .filter(|&column| column < table.outputs)
            {
                Some(column) => with_simd!(self.isa, simd => table.column(simd, column, out)),
                None => out.fill(Default::default()),
            }
        });
        Ok(())
    }

    fn angles(&mut self, rotary: &Rotary, batch: &Batch, out: &mut Rows) -> Result<()> {
        heads::angles(&mut self.pool, rotary, &batch.positions, out);
        Ok(())
    }

    fn add_norm(
        &mut self,
        norm: &Norm,
        residual: &mut Rows,
        delta: Option<&Rows>,
        out: &mut Rows,
    ) -> Result<()> {
        with_simd!(self.isa, simd => norm::add_norm(simd, &mut self.pool, norm, residual, delta, out));
        Ok(())
    }

    fn linear(&mut self, layer: &Self::Linear, input: &Rows, out: &mut Rows) -> Result<()> {
        self.multiply(layer, &[input.len()], &|row| input.row(row), out);
        Ok(())
    }

    fn attention(&mut self, op: heads::Inputs, cache: &mut Cache, out: &mut Rows) -> Result<()> {
        let pool = &mut self.pool;
        with_simd!(self.isa, simd => match cache.layout.shape.precision {
            Precision::Float32 => attention::attention::<_, f32>(simd, pool, &op, cache, out),
            Precision::Bfloat16 => attention::attention::<_, half::bf16>(simd, pool, &op, cache, out),
            Precision::Int8 => unreachable!("`Layout::new` refuses it"),
        });
        Ok(())
    }

    fn keep_wanted(&mut self, rows: &mut Rows, batch: &Batch) -> Result<()> {
        rows.keep(&batch.wanted, 1);
        Ok(())
    }

    fn copy_rows(&mut self, from: &Rows, range: Range<usize>, out: &mut Rows) -> Result<()> {
        let blocks = from.blocks();
        out.resize(range.len()).copy_from_slice(&from.all()[range.start * blocks..range.end * blocks]);
        Ok(())
    }

    fn set_deadline(&mut self, deadline: Instant) {
        self.group.iter_mut().chain(&mut self.lanes).for_each(|group| group.set_deadline(deadline));
    }

    fn all_reduce(&mut self, rows: &mut Rows) -> Result<()> {
        let values = rows.resize(rows.len()).as_flattened_mut();
        self.group.as_mut().map_or(Ok(()), |group| group.all_reduce(&mut self.pool, values))
    }

    fn broadcast(&mut self, values: &mut [u32]) -> Result<()> {
        self.group.as_mut().map_or(Ok(()), |group| group.broadcast(values))
    }

    fn read_logits(
        &mut self,
        part: &Rows,
        vocab: usize,
        wants: &[Want],
        mut read: impl FnMut(usize, Logits),
    ) -> Result<()> {
        let mut logits = part;
        if let Some(group) = &mut self.group {
            if self.gathered.width() != vocab {
                self.gathered = Rows::new(Self::LOGIT_ROWS, vocab)?;
            }
            group.gather(part, &mut self.gathered)?;
            logits = &self.gathered;
        }
        let mut best = vec![(0, 0.0); if self.share.leads() { wants.len() } else { 0 }];
        self.pool.run_chunks(&mut best, 1, |row, best| {
            let (token, peak) = self.isa.argmax(logits.values(row));
            best[0] = (token as u32, peak);
        });
        best.chunks(1)
            .enumerate()
            .for_each(|(row, best)| read(row, Logits { best, all: Some(logits.values(row)) }));
        Ok(())
    }

    fn read_row(&mut self, rows: &Rows, row: usize, out: &mut [f32]) -> Result<()> {
        out.copy_from_slice(rows.values(row));
        Ok(())
    }
}
