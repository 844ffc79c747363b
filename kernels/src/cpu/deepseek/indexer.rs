//! The indexer: it scores every entry that a token may see, and keeps the best.
//!
//! Keys are cached in the cache's own precision, so they need no Hadamard rotation.

use std::sync::Arc;

use super::Workspace;
use super::heads::{self, STRETCH, transpose};
use super::store::Store;
use crate::cpu::batch::Batch;
use crate::cpu::disjoint::Disjoint;
use crate::cpu::isa::{Dot, vectorised, with_simd};
use crate::cpu::pack::Packed;
use crate::cpu::pool::Pool;
use crate::cpu::tile::LANES;
use crate::cpu::{Cpu, Rows};
use crate::deepseek::{FINE_RATIO, Index, IndexerWeights, Shape};
use crate::{Device, Result};

/// Rows whose scores are held at once.
const ROUND_ROWS: usize = 32;
/// Entries in a task, so that threads share the work of a single token too.
const TASK_ENTRIES: usize = 8 * STRETCH;

pub struct Indexer {
    query: Arc<Packed>,
    head_weights: Arc<Packed>,
}

impl Indexer {
    pub(super) fn load(cpu: &mut Cpu, weights: &IndexerWeights) -> Result<Self> {
        let mut load = |(matrix, precision): &_| cpu.load_linear(std::slice::from_ref(matrix), *precision);
        Ok(Self { query: load(&weights.query)?, head_weights: load(&weights.head_weights)? })
    }
}

pub struct Scratch {
    queries: Rows,
    head_weights: Rows,
    /// The rows that may see more entries than are kept.
    crowded: Vec<usize>,
    /// Score and index of every entry, for each row of a round.
    scored: Vec<(f32, u32)>,
    chosen: Vec<u32>,
}

impl Scratch {
    pub fn new(cpu: &mut Cpu, shape: &Shape, tokens: usize) -> Result<Self> {
        Ok(Self {
            queries: cpu.new_rows(tokens, shape.index_heads * shape.index_dim)?,
            head_weights: cpu.new_rows(tokens, shape.index_heads)?,
            crowded: Vec::new(),
            scored: Vec::new(),
            chosen: Vec::new(),
        })
    }

    /// In rising order. Only a row that may see more entries than are kept has them.
    pub fn chosen(&self, shape: &Shape, row: usize) -> &[u32] {
        &self.chosen[row * shape.index_top..][..shape.index_top]
    }
}

fn visible(batch: &Batch, row: usize) -> usize {
    (batch.positions[row] + 1) / FINE_RATIO
}

pub fn index(cpu: &mut Cpu, work: &mut Workspace, batch: &Batch, op: &Index<Cpu>) -> Result<()> {
    let (shape, scratch, tokens) = (&work.shape, &mut work.indexer, op.input.len());
    scratch.crowded.clear();
    scratch.crowded.extend((0..tokens).filter(|&row| visible(batch, row) > shape.index_top));
    if scratch.crowded.is_empty() {
        return Ok(());
    }
    cpu.linear(&op.indexer.query, op.query, &mut scratch.queries)?;
    cpu.linear(&op.indexer.head_weights, op.input, &mut scratch.head_weights)?;
    let blocks = scratch.queries.blocks();
    cpu.pool.run_chunks(scratch.queries.resize(tokens), blocks, |row, heads| {
        let heads = heads.as_flattened_mut().chunks_exact_mut(shape.index_dim);
        heads.for_each(|head| work.entry_angles.rotate(row, head));
    });
    scratch.chosen.resize(tokens * shape.index_top, 0);
    with_simd!(cpu.isa, simd => choose(simd, &mut cpu.pool, work, batch, op.keys));
    Ok(())
}

fn choose<S: Dot<f32>>(simd: S, pool: &mut Pool, work: &mut Workspace, batch: &Batch, keys: &Store) {
    let Scratch { queries, head_weights, crowded, scored, chosen } = &mut work.indexer;
    let (dim, top) = (work.shape.index_dim, work.shape.index_top);
    let chosen = Disjoint::new(chosen);
    for rows in crowded.chunks(ROUND_ROWS) {
        let tasks = rows.iter().map(|&row| visible(batch, row).div_ceil(TASK_ENTRIES)).max().unwrap_or(0);
        scored.resize(rows.len() * tasks * TASK_ENTRIES, (0.0, 0));
        let parts = Disjoint::new(scored);
        pool.run_with(&mut work.heads, rows.len() * tasks, |task, scratch| {
            let (row, first) = (rows[task / tasks], task % tasks * TASK_ENTRIES);
            let count = visible(batch, row).saturating_sub(first).min(TASK_ENTRIES);
            // SAFETY: each task has its own entries.
            let out = unsafe { parts.part(task * TASK_ENTRIES, count) };
            let heads::Scratch { queries: channels, stretch, .. } = scratch;
            let weights = head_weights.row(row);
            channels.resize(weights.len() * dim, [0.0; LANES]);
            vectorised!(simd, {
                for (heads, channels) in queries.values(row).chunks(LANES * dim).zip(channels.chunks_mut(dim))
                {
                    transpose(heads, channels);
                }
                for (first, out) in (first..).step_by(STRETCH).zip(out.chunks_mut(STRETCH)) {
                    stretch.gather(keys, batch.pages_of_row(row, keys.shape.group), first..first + out.len());
                    let (mut sums, mut dots) = ([simd.splat(0.0); STRETCH], [[0.0; LANES]; STRETCH]);
                    for (channels, weights) in channels.chunks_exact(dim).zip(weights) {
                        for (sum, dot) in sums.iter_mut().zip(stretch.scores(simd, channels, &mut dots)) {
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
            chosen.iter_mut().zip(scored).for_each(|(place, (_, entry))| *place = *entry);
            chosen.sort_unstable();
        });
    }
}
