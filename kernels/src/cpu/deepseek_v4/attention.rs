//! Sparse attention over a token's sliding window and compressed entries, in one online softmax with a sink for
//! each head. A task is one token and 16 of its heads.

use std::f32::consts::LOG2_E;

use super::Workspace;
use super::heads::{Channels, HeadScratch, SEGMENT, Segment, transpose};
use crate::cpu::batch::Batch;
use crate::cpu::isa::math::{dot, exp2, split};
use crate::cpu::isa::tile::{LANES, Lanes};
use crate::cpu::isa::{Dot, vectorised};
use crate::cpu::runtime::disjoint::Disjoint;
use crate::cpu::runtime::thread_pool::ThreadPool;
use crate::cpu::{Cpu, Rows};
use crate::ops::deepseek_v4::{Attend, CSA_RATIO};

pub fn attend<S: Dot<f32>>(
    simd: S,
    pool: &mut ThreadPool,
    work: &mut Workspace,
    batch: &Batch,
    Attend { queries, latent, sinks, window, entries }: Attend<Cpu>,
    out: &mut Rows,
) {
    let shape = &work.shape;
    let tokens = queries.len();
    let dim = shape.head_dim;
    let blocks = dim / LANES;
    let strips = shape.heads.div_ceil(LANES);
    let angles = if entries.is_some() { &work.entry_angles } else { &work.window_angles };
    for (row, values) in latent.resize(tokens).chunks_exact_mut(blocks).enumerate() {
        angles.rotate(row, values.as_flattened_mut());
        window.write(batch.pages_of_row(row, window.shape.group), batch.positions[row], values);
    }

    let queries = Disjoint::new(queries.all_mut());
    let out = Disjoint::new(out.resize(tokens));
    pool.run_with(&mut work.heads, tokens * strips, |task, scratch| {
        let HeadScratch { queries: channels, outputs, segment } = scratch;
        let row = task / strips;
        let first_head = task % strips * LANES;
        let position = batch.positions[row];
        let heads = LANES.min(shape.heads - first_head);
        let first = (row * shape.heads + first_head) * blocks;
        // SAFETY: each task has its own heads of its own row.
        let queries = unsafe { queries.part(first, heads * blocks) };
        // SAFETY: each task has its own heads of its own row.
        let out = unsafe { out.part(first, heads * blocks) };
        channels.resize(dim, [0.0; LANES]);
        outputs.clear();
        outputs.resize(dim, [0.0; LANES]);

        vectorised!(simd, {
            for head in queries.chunks_exact_mut(blocks) {
                // Scores are in units of log 2, for `exp2`.
                let rms = (dot(simd, head, head) / dim as f32 + shape.norm_epsilon).sqrt();
                let scale = LOG2_E / (dim as f32).sqrt() / rms;
                for value in head.as_flattened_mut() {
                    *value *= scale;
                }
                angles.rotate(row, head.as_flattened_mut());
            }
            transpose(queries.as_flattened(), channels);
            let mut softmax = SinkSoftmax::new(simd, &sinks[first_head..][..heads]);

            let pages = batch.pages_of_row(row, window.shape.group);
            for start in ((position + 1).saturating_sub(shape.window)..=position).step_by(SEGMENT) {
                segment.gather(window, pages, start..(start + SEGMENT).min(position + 1));
                softmax.extend(segment, channels, outputs);
            }
            if let Some(entries) = entries {
                let pages = batch.pages_of_row(row, entries.shape.group);
                let visible = (position + 1) / entries.shape.ratio;
                let chosen = (entries.shape.ratio == CSA_RATIO && visible > shape.index_top)
                    .then(|| work.indexer.chosen(shape, row));
                let count = chosen.map_or(visible, <[u32]>::len);
                for start in (0..count).step_by(SEGMENT) {
                    let places = start..count.min(start + SEGMENT);
                    segment.gather(
                        entries,
                        pages,
                        places.map(|at| chosen.map_or(at, |chosen| chosen[at] as usize)),
                    );
                    softmax.extend(segment, channels, outputs);
                }
            }

            let totals = simd.lanes(softmax.total);
            for (lane, head) in out.as_flattened_mut().chunks_exact_mut(dim).enumerate() {
                let inverse = totals[lane].recip();
                for (value, channel) in head.iter_mut().zip(&*outputs) {
                    *value = channel[lane] * inverse;
                }
                angles.rotate_back(row, head);
            }
        });
    });
}

/// The online softmax of 16 heads over the rows seen so far.
struct SinkSoftmax<S: Dot<f32>> {
    simd: S,
    /// The largest score. Weights are relative to it.
    peak: S::Vector,
    total: S::Vector,
}

impl<S: Dot<f32>> SinkSoftmax<S> {
    /// A sink is one more score, whose row is zero.
    #[inline(always)]
    fn new(simd: S, sinks: &[f32]) -> Self {
        let (whole, rest) = split(sinks, 0.0);
        let sinks: &Lanes = whole.first().unwrap_or(&rest);
        Self { simd, peak: simd.mul(simd.load(sinks), simd.splat(LOG2_E)), total: simd.splat(1.0) }
    }

    #[inline(always)]
    fn extend(&mut self, segment: &Segment, queries: &Channels, outputs: &mut Channels) {
        let simd = self.simd;
        let mut scores = [[0.0; LANES]; SEGMENT];
        let scores = segment.scores(simd, queries, &mut scores);
        let mut peak = self.peak;
        for score in &*scores {
            peak = simd.max(simd.load(score), peak);
        }
        let correction = exp2(simd, simd.sub(self.peak, peak));
        self.peak = peak;
        self.total = simd.mul(self.total, correction);
        for score in &mut *scores {
            let weight = exp2(simd, simd.sub(simd.load(score), peak));
            *score = simd.lanes(weight);
            self.total = simd.add(self.total, weight);
        }
        segment.accumulate(simd, scores, correction, outputs);
    }
}
