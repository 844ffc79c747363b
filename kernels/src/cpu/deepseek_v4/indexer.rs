//! The indexer scores every entry that a token may see, and keeps the top k.
//!
//! Keys are cached in the cache's own number format, so they need no Hadamard rotation.

use std::sync::Arc;

use super::Workspace;
use super::heads::{HeadScratch, SEGMENT, transpose};
use super::store::Store;
use crate::Result;
use crate::cpu::batch::Batch;
use crate::cpu::gemm::pack::Packed;
use crate::cpu::isa::tile::LANES;
use crate::cpu::isa::{Dot, vectorised, with_simd};
use crate::cpu::runtime::disjoint::Disjoint;
use crate::cpu::runtime::thread_pool::ThreadPool;
use crate::cpu::{Cpu, Rows};
use crate::ops::Device;
use crate::ops::deepseek_v4::{CSA_RATIO, Index, IndexerWeights, Shape};

/// The scores of this many rows are held at once.
const ROUND_ROWS: usize = 32;
/// A task scores this many entries, so that threads share the work of a single token too.
const TASK_ENTRIES: usize = 8 * SEGMENT;

pub struct Indexer {
    query: Arc<Packed>,
    head_weights: Arc<Packed>,
}

impl Indexer {
    pub(super) fn load(cpu: &mut Cpu, weights: &IndexerWeights) -> Result<Self> {
        let mut load = |(matrix, format): &_| cpu.load_linear(std::slice::from_ref(matrix), *format);
        Ok(Self { query: load(&weights.query)?, head_weights: load(&weights.head_weights)? })
    }
}

pub struct IndexerScratch {
    queries: Rows,
    head_weights: Rows,
    /// The rows that may see more entries than are kept.
    sparse_rows: Vec<usize>,
    /// The score and index of every entry, for each row of a round.
    scored: Vec<(f32, u32)>,
    chosen: Vec<u32>,
}

impl IndexerScratch {
    pub fn new(cpu: &mut Cpu, shape: &Shape, tokens: usize) -> Result<Self> {
        Ok(Self {
            queries: cpu.new_rows(tokens, shape.index_heads * shape.index_dim)?,
            head_weights: cpu.new_rows(tokens, shape.index_heads)?,
            sparse_rows: Vec::new(),
            scored: Vec::new(),
            chosen: Vec::new(),
        })
    }

    /// Returns a row's top-k entries, in rising order. Only a row that may see more entries than are kept has them.
    pub fn chosen(&self, shape: &Shape, row: usize) -> &[u32] {
        &self.chosen[row * shape.index_top..][..shape.index_top]
    }
}

fn visible(batch: &Batch, row: usize) -> usize {
    (batch.positions[row] + 1) / CSA_RATIO
}

pub fn index(cpu: &mut Cpu, work: &mut Workspace, batch: &Batch, op: &Index<Cpu>) -> Result<()> {
    let shape = &work.shape;
    let scratch = &mut work.indexer;
    let tokens = op.input.len();
    scratch.sparse_rows.clear();
    scratch.sparse_rows.extend((0..tokens).filter(|&row| visible(batch, row) > shape.index_top));
    if scratch.sparse_rows.is_empty() {
        return Ok(());
    }
    cpu.linear(&op.indexer.query, op.query, &mut scratch.queries)?;
    cpu.linear(&op.indexer.head_weights, op.input, &mut scratch.head_weights)?;
    let blocks = scratch.queries.blocks();
    cpu.pool.run_chunks(scratch.queries.resize(tokens), blocks, |row, heads| {
        for head in heads.as_flattened_mut().chunks_exact_mut(shape.index_dim) {
            work.entry_angles.rotate(row, head);
        }
    });
    scratch.chosen.resize(tokens * shape.index_top, 0);
    with_simd!(cpu.isa, simd => choose(simd, &mut cpu.pool, work, batch, op.keys));
    Ok(())
}

fn choose<S: Dot<f32>>(simd: S, pool: &mut ThreadPool, work: &mut Workspace, batch: &Batch, keys: &Store) {
    let IndexerScratch { queries, head_weights, sparse_rows, scored, chosen } = &mut work.indexer;
    let dim = work.shape.index_dim;
    let top = work.shape.index_top;
    let chosen = Disjoint::new(chosen);
    for rows in sparse_rows.chunks(ROUND_ROWS) {
        let tasks = rows.iter().map(|&row| visible(batch, row).div_ceil(TASK_ENTRIES)).max().unwrap_or(0);
        scored.resize(rows.len() * tasks * TASK_ENTRIES, (0.0, 0));
        let parts = Disjoint::new(scored);
        pool.run_with(&mut work.heads, rows.len() * tasks, |task, scratch| {
            let row = rows[task / tasks];
            let first = task % tasks * TASK_ENTRIES;
            let count = visible(batch, row).saturating_sub(first).min(TASK_ENTRIES);
            // SAFETY: each task has its own entries.
            let out = unsafe { parts.part(task * TASK_ENTRIES, count) };
            let HeadScratch { queries: channels, segment, .. } = scratch;
            let weights = head_weights.row(row);
            channels.resize(weights.len() * dim, [0.0; LANES]);
            vectorised!(simd, {
                for (heads, channels) in queries.values(row).chunks(LANES * dim).zip(channels.chunks_mut(dim))
                {
                    transpose(heads, channels);
                }
                for (first, out) in (first..).step_by(SEGMENT).zip(out.chunks_mut(SEGMENT)) {
                    segment.gather(keys, batch.pages_of_row(row, keys.shape.group), first..first + out.len());
                    let mut sums = [simd.splat(0.0); SEGMENT];
                    let mut dots = [[0.0; LANES]; SEGMENT];
                    for (channels, weights) in channels.chunks_exact(dim).zip(weights) {
                        for (sum, dot) in sums.iter_mut().zip(segment.scores(simd, channels, &mut dots)) {
                            *sum = simd.mul_add(
                                simd.max(simd.load(dot), simd.splat(0.0)),
                                simd.load(weights),
                                *sum,
                            );
                        }
                    }
                    // Scores only select, so their constant factor is left out.
                    for (entry, (out, sum)) in (first as u32..).zip(out.iter_mut().zip(sums)) {
                        *out = (simd.sum_lanes(sum), entry);
                    }
                }
            });
        });
        pool.run_chunks(scored, tasks * TASK_ENTRIES, |task, scored| {
            let scored = &mut scored[..visible(batch, rows[task])];
            scored.select_nth_unstable_by(top, |a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
            // SAFETY: each task has its own row.
            let chosen = unsafe { chosen.part(rows[task] * top, top) };
            for (place, (_, entry)) in chosen.iter_mut().zip(scored) {
                *place = *entry;
            }
            chosen.sort_unstable();
        });
    }
}
