//! Attention over a token's window and entries, in one running softmax with a sink for each head.
//! A task is one token and 16 of its heads.

use std::f32::consts::LOG2_E;

use super::Workspace;
use super::heads::{Channels, STRETCH, Scratch, Stretch, transpose};
use crate::cpu::batch::Batch;
use crate::cpu::disjoint::Disjoint;
use crate::cpu::isa::{Dot, vectorised};
use crate::cpu::math::{dot, exp2, split};
use crate::cpu::pool::Pool;
use crate::cpu::tile::{LANES, Lanes};
use crate::cpu::{Cpu, Rows};
use crate::deepseek::{Attend, FINE_RATIO};

pub fn attend<S: Dot<f32>>(
    simd: S,
    pool: &mut Pool,
    work: &mut Workspace,
    batch: &Batch,
    Attend { queries, latent, sinks, window, entries }: Attend<Cpu>,
    out: &mut Rows,
) {
    let (shape, tokens) = (&work.shape, queries.len());
    let (dim, blocks, strips) = (shape.head_dim, shape.head_dim / LANES, shape.heads.div_ceil(LANES));
    let angles = if entries.is_some() { &work.entry_angles } else { &work.window_angles };
    for (row, values) in latent.resize(tokens).chunks_exact_mut(blocks).enumerate() {
        angles.rotate(row, values.as_flattened_mut());
        window.write(batch.pages_of_row(row, window.shape.group), batch.positions[row], values);
    }

    let (queries, out) = (Disjoint::new(queries.resize(tokens)), Disjoint::new(out.resize(tokens)));
    pool.run_with(
        &mut work.heads,
        tokens * strips,
        |task, Scratch { queries: channels, outputs, stretch }| {
            let (row, first_head) = (task / strips, task % strips * LANES);
            let (position, heads) = (batch.positions[row], LANES.min(shape.heads - first_head));
            let first = (row * shape.heads + first_head) * blocks;
            // SAFETY: each task has its own heads of its own row.
            let (queries, out) =
                unsafe { (queries.part(first, heads * blocks), out.part(first, heads * blocks)) };
            channels.resize(dim, [0.0; LANES]);
            outputs.clear();
            outputs.resize(dim, [0.0; LANES]);

            vectorised!(simd, {
                for head in queries.chunks_exact_mut(blocks) {
                    // Scores are in units of log 2, for `exp2`.
                    let rms = (dot(simd, head, head) / dim as f32 + shape.norm_epsilon).sqrt();
                    let scale = LOG2_E / (dim as f32).sqrt() / rms;
                    head.as_flattened_mut().iter_mut().for_each(|value| *value *= scale);
                    angles.rotate(row, head.as_flattened_mut());
                }
                transpose(queries.as_flattened(), channels);
                let mut softmax = Softmax::new(simd, &sinks[first_head..][..heads]);

                let pages = batch.pages_of_row(row, window.shape.group);
                for start in ((position + 1).saturating_sub(shape.window)..=position).step_by(STRETCH) {
                    stretch.gather(window, pages, start..(start + STRETCH).min(position + 1));
                    softmax.extend(stretch, channels, outputs);
                }
                if let Some(entries) = entries {
                    let pages = batch.pages_of_row(row, entries.shape.group);
                    let visible = (position + 1) / entries.shape.ratio;
                    let chosen = (entries.shape.ratio == FINE_RATIO && visible > shape.index_top)
                        .then(|| work.indexer.chosen(shape, row));
                    let count = chosen.map_or(visible, <[u32]>::len);
                    for start in (0..count).step_by(STRETCH) {
                        let places = start..count.min(start + STRETCH);
                        stretch.gather(
                            entries,
                            pages,
                            places.map(|at| chosen.map_or(at, |chosen| chosen[at] as usize)),
                        );
                        softmax.extend(stretch, channels, outputs);
                    }
                }

                let totals = simd.lanes(softmax.total);
                for (lane, head) in out.as_flattened_mut().chunks_exact_mut(dim).enumerate() {
                    let inverse = totals[lane].recip();
                    head.iter_mut()
                        .zip(&*outputs)
                        .for_each(|(value, channel)| *value = channel[lane] * inverse);
                    angles.rotate_back(row, head);
                }
            });
        },
    );
}

/// The softmax of 16 heads over the rows seen so far.
struct Softmax<S: Dot<f32>> {
    simd: S,
    /// The largest score. Weights are relative to it.
    peak: S::Vector,
    total: S::Vector,
}

impl<S: Dot<f32>> Softmax<S> {
    /// A sink is one more score, whose row is zero.
    #[inline(always)]
    fn new(simd: S, sinks: &[f32]) -> Self {
        let (whole, rest) = split(sinks, 0.0);
        let sinks: &Lanes = whole.first().unwrap_or(&rest);
        Self { simd, peak: simd.mul(simd.load(sinks), simd.splat(LOG2_E)), total: simd.splat(1.0) }
    }

    #[inline(always)]
    fn extend(&mut self, stretch: &Stretch, queries: &Channels, outputs: &mut Channels) {
        let (simd, mut scores) = (self.simd, [[0.0; LANES]; STRETCH]);
        let scores = stretch.scores(simd, queries, &mut scores);
        let mut peak = self.peak;
        for score in &*scores {
            peak = simd.max(simd.load(score), peak);
        }
        let correction = exp2(simd, simd.sub(self.peak, peak));
        (self.peak, self.total) = (peak, simd.mul(self.total, correction));
        for score in &mut *scores {
            let weight = exp2(simd, simd.sub(simd.load(score), peak));
            (*score, self.total) = (simd.lanes(weight), simd.add(self.total, weight));
        }
        stretch.accumulate(simd, scores, correction, outputs);
    }
}
