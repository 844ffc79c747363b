//! Compressors: each block of tokens is pooled into one entry, with a softmax for every channel.

use std::f32::consts::LOG2_E;
use std::sync::Arc;

use super::Workspace;
use super::store::Store;
use crate::Result;
use crate::cpu::batch::Batch;
use crate::cpu::gemm::pack::Packed;
use crate::cpu::isa::math::exp2;
use crate::cpu::isa::tile::{LANES, Lanes};
use crate::cpu::isa::{Simd, vectorised};
use crate::cpu::norm::Norm;
use crate::cpu::runtime::thread_pool::ThreadPool;
use crate::cpu::{Cpu, Rows};
use crate::ops::Device;
use crate::ops::deepseek_v4::{CSA_RATIO, CompressorWeights, Shape};

pub struct Compressor {
    ratio: usize,
    /// The projection's outputs are the values and then the scores.
    projection: Arc<Packed>,
    position_bias: Vec<f32>,
    norm: Norm,
}

pub struct CompressorScratch {
    /// The projection's output, reshaped to the width of each compressor in turn.
    projected: Rows,
    /// The rows that complete a block.
    closing: Vec<usize>,
    /// The entry of each completed block.
    pooled: Vec<Lanes>,
}

impl CompressorScratch {
    pub fn new(cpu: &mut Cpu, shape: &Shape, tokens: usize) -> Result<Self> {
        let projected = cpu.new_rows(tokens, 4 * shape.head_dim.max(shape.index_dim))?;
        Ok(Self { projected, closing: Vec::new(), pooled: Vec::new() })
    }
}

impl Compressor {
    pub(super) fn load(cpu: &mut Cpu, shape: &Shape, weights: &CompressorWeights) -> Result<Self> {
        Ok(Self {
            ratio: weights.ratio,
            projection: cpu.load_linear(&[weights.values.clone(), weights.scores.clone()], weights.format)?,
            position_bias: weights.position_bias.clone(),
            norm: Norm::new(&weights.norm, None, shape.norm_epsilon),
        })
    }

    /// Adds each row's values and scores to `state`.
    pub(super) fn record(
        &self,
        cpu: &mut Cpu,
        scratch: &mut CompressorScratch,
        batch: &Batch,
        input: &Rows,
        state: &mut Store,
    ) -> Result<()> {
        let projected = &mut scratch.projected;
        projected.reshape(self.projection.outputs);
        cpu.linear(&self.projection, input, projected)?;
        let blocks = projected.blocks();
        let half = projected.width() / 2;
        let rows = projected.resize(input.len()).chunks_exact_mut(blocks);
        for (row, (values, &position)) in rows.zip(&batch.positions).enumerate() {
            let bias = &self.position_bias[position % self.ratio * half..];
            for (score, bias) in values.as_flattened_mut()[half..].iter_mut().zip(bias) {
                *score += bias;
            }
            state.write(batch.pages_of_row(row, state.shape.group), position, values);
        }
        Ok(())
    }

    /// Makes the entry of each block that ends in the batch.
    pub(super) fn pool_blocks(
        &self,
        simd: impl Simd,
        pool: &mut ThreadPool,
        work: &mut Workspace,
        batch: &Batch,
        state: &Store,
        entries: &mut Store,
    ) {
        let CompressorScratch { closing, pooled, .. } = &mut work.compressor;
        let blocks = entries.shape.width / LANES;
        closing.clear();
        closing.extend(
            (0..batch.positions.len()).filter(|&row| (batch.positions[row] + 1).is_multiple_of(self.ratio)),
        );
        pooled.resize(closing.len() * blocks, [0.0; LANES]);
        pool.run_chunks(pooled, blocks, |task, entry| {
            let row = closing[task];
            let first = batch.positions[row] + 1 - self.ratio;
            vectorised!(simd, {
                self.pool_block(simd, state, batch.pages_of_row(row, state.shape.group), first, entry);
                self.norm.apply(simd, entry);
            });
            work.entry_angles.rotate_to(first, entry.as_flattened_mut());
        });
        for (&row, entry) in closing.iter().zip(pooled.chunks_exact(blocks)) {
            entries.write(
                batch.pages_of_row(row, entries.shape.group),
                batch.positions[row] / self.ratio,
                entry,
            );
        }
    }

    /// Pools the block that starts at position `first`.
    #[inline(always)]
    fn pool_block<S: Simd>(&self, simd: S, state: &Store, pages: &[u32], first: usize, entry: &mut [Lanes]) {
        // Overlapping blocks take the first halves of the block before, and the second halves of their own.
        let overlap = if self.ratio == CSA_RATIO { self.ratio } else { 0 };
        let blocks = entry.len();
        let first_score = state.shape.width / LANES / 2;
        let candidates = first.saturating_sub(overlap)..first + self.ratio;
        for (block, out) in entry.iter_mut().enumerate() {
            let candidate = |position: usize| {
                let row = state.floats(pages, position);
                let block = if overlap > 0 && position >= first { blocks + block } else { block };
                (&row[block], &row[first_score + block])
            };
            let mut peak = simd.splat(f32::NEG_INFINITY);
            for position in candidates.clone() {
                peak = simd.max(simd.load(candidate(position).1), peak);
            }
            let mut sum = simd.splat(0.0);
            let mut total = simd.splat(0.0);
            for position in candidates.clone() {
                let (value, score) = candidate(position);
                let weight = exp2(simd, simd.mul(simd.sub(simd.load(score), peak), simd.splat(LOG2_E)));
                sum = simd.mul_add(weight, simd.load(value), sum);
                total = simd.add(total, weight);
            }
            *out = simd.lanes(simd.div(sum, total));
        }
    }
}
