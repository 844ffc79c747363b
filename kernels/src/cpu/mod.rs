//! The CPU device.
//!
//! A row's results are bit-identical whatever else is in its batch, however its sequence was cut
//! into steps, and on any number of threads. That holds for one instruction set and precision,
//! because threads divide the outputs among them and never the terms of a sum.

#![allow(unsafe_code, reason = "SIMD intrinsics, and threads that write to one buffer")]
#![allow(clippy::needless_range_loop, reason = "register tiles read best as indexed loops")]

mod attention;
mod batch;
mod cache;
mod disjoint;
mod heads;
mod isa;
mod linear;
mod logits;
mod math;
mod memory;
mod norm;
mod pack;
mod pool;
mod product;
mod rows;
mod tile;

use std::ops::Range;
use std::sync::Arc;

use self::attention::Cache;
use self::batch::Batch;
use self::cache::Layout;
pub use self::isa::Isa;
use self::isa::with_simd;
use self::linear::Staging;
use self::norm::Norm;
use self::pack::{Packed, Source};
use self::pool::Pool;
pub use self::rows::Rows;
use self::tile::with_weight;
use crate::{CacheShape, Device, Matrix, Precision, Result, Rotary, Span};

pub struct Cpu {
    isa: Isa,
    pool: Pool,
    /// Large enough for any `Rows` made so far.
    staging: Staging,
    rows_bytes: usize,
}

impl Cpu {
    pub fn new(isa: Isa, threads: usize) -> Result<Self> {
        Ok(Self { isa, pool: Pool::new(threads)?, staging: Staging::new(0)?, rows_bytes: 0 })
    }

    fn pack(&mut self, source: Source, precision: Precision) -> Result<Arc<Packed>> {
        with_simd!(self.isa, simd => Packed::new(simd, &mut self.pool, source, precision)).map(Arc::new)
    }
}

impl Device for Cpu {
    type Rows = Rows;
    type Linear = Arc<Packed>;
    type Embedding = Arc<Packed>;
    type Norm = Norm;
    type Rotary = Rotary;
    type Cache = Cache;
    type Batch = Batch;

    fn describe(&self) -> String {
        format!("cpu, {} kernels, threads: {}", self.isa.name(), self.pool.threads())
    }

    fn free_bytes(&self) -> u64 {
        memory::available_bytes()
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

    fn load_embedding(&mut self, table: &Matrix, precision: Precision) -> Result<Self::Embedding> {
        self.load_linear(std::slice::from_ref(table), precision)
    }

    fn tied_head(&mut self, table: &Self::Embedding) -> Result<Self::Linear> {
        Ok(Arc::clone(table))
    }

    fn load_norm(&mut self, weights: &[f32], epsilon: f32) -> Result<Norm> {
        Ok(Norm::new(weights, epsilon))
    }

    fn load_rotary(&mut self, rotary: &Rotary) -> Result<Rotary> {
        Ok(rotary.clone())
    }

    fn upload(&mut self, spans: &[Span], batch: &mut Batch) -> Result<()> {
        batch.fill(spans);
        Ok(())
    }

    fn embed(&mut self, table: &Self::Embedding, batch: &Batch, out: &mut Rows) -> Result<()> {
        assert_eq!(out.width(), table.inputs);
        let blocks = out.blocks();
        self.pool.run_chunks(out.resize(batch.tokens.len()), blocks, |row, out| {
            table.column(batch.tokens[row] as usize, out);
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
        with_simd!(self.isa, simd => with_weight!(layer.precision, W => {
            linear::linear::<_, W>(simd, &mut self.pool, &mut self.staging, layer, input, out);
        }));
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

    fn keep_rows(&mut self, rows: &mut Rows, keep: &[usize]) -> Result<()> {
        let blocks = rows.blocks();
        let all = rows.resize(rows.len());
        for (to, from) in keep.iter().enumerate() {
            all.copy_within(from * blocks..(from + 1) * blocks, to * blocks);
        }
        rows.resize(keep.len());
        Ok(())
    }

    fn copy_rows(&mut self, from: &Rows, range: Range<usize>, out: &mut Rows) -> Result<()> {
        let blocks = from.blocks();
        out.resize(range.len()).copy_from_slice(&from.all()[range.start * blocks..range.end * blocks]);
        Ok(())
    }

    fn greedy(&mut self, logits: &Rows, out: &mut Vec<(u32, f32)>) -> Result<()> {
        out.resize(logits.len(), (0, 0.0));
        self.pool.run_chunks(out, 1, |row, out| {
            let (column, value) = self.isa.argmax(logits.values(row));
            out[0] = (column as u32, value);
        });
        Ok(())
    }

    fn read_row(&mut self, rows: &Rows, row: usize, out: &mut [f32]) -> Result<()> {
        out.copy_from_slice(rows.values(row));
        Ok(())
    }
}
