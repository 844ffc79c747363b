//! One row's online softmax, which takes a segment of scores at a time.

use std::ops::Range;

use crate::cpu::isa::Dot;
use crate::cpu::isa::math::{exp2, exp2_each, largest};
use crate::cpu::isa::tile::{LANES, Lanes, Weight};

#[derive(Clone, Copy)]
pub struct OnlineSoftmax {
    /// The largest score so far. Weights are relative to it.
    peak: f32,
    /// The sum of the weights, not yet folded across SIMD lanes.
    pub total: Lanes,
    /// The factor by which the last change of `peak` rescales earlier sums.
    pub correction: f32,
}

impl OnlineSoftmax {
    pub const EMPTY: Self = Self { peak: f32::NEG_INFINITY, total: [0.0; LANES], correction: 0.0 };

    /// Takes in the `visible` scores, and gives `keep` the weights of each vector of `scores`, to be multiplied
    /// by values of type `W`. `visible` may reach past the end of `scores`, or lie wholly beyond it.
    #[inline(always)]
    pub fn extend<S: Dot<W>, W: Weight>(
        &mut self,
        simd: S,
        scale: f32,
        scores: &mut [Lanes],
        visible: Range<usize>,
        mut keep: impl FnMut(usize, S::Vector),
    ) {
        if visible.start >= scores.len() * LANES {
            // The row's window has not begun, so there is no peak yet for weights to be relative to.
            for index in 0..scores.len() {
                keep(index, simd.splat(0.0));
            }
            return;
        }
        if visible.start > 0 {
            scores.as_flattened_mut()[..visible.start].fill(f32::NEG_INFINITY);
        }
        if visible.end < scores.len() * LANES {
            scores.as_flattened_mut()[visible.end..].fill(f32::NEG_INFINITY);
        }
        let peak = self.peak.max(largest(simd, scores) * scale);
        let correction = exp2(simd, simd.splat(self.peak - peak));
        let mut total = simd.mul(simd.load(&self.total), correction);
        let mut index = 0;
        macro_rules! take {
            ($scores:expr) => {
                for weight in weights::<S, W, _>(simd, $scores, scale, peak) {
                    total = simd.add(total, weight);
                    keep(index, weight);
                    index += 1;
                }
            };
        }
        let (fours, rest) = if S::ROOMY { scores.as_chunks::<4>() } else { (&[][..], &*scores) };
        for scores in fours {
            take!(scores);
        }
        for scores in rest {
            take!(std::array::from_ref(scores));
        }
        *self = Self { peak, total: simd.lanes(total), correction: simd.lanes(correction)[0] };
    }
}

#[inline(always)]
fn weights<S: Dot<W>, W: Weight, const N: usize>(
    simd: S,
    scores: &[Lanes; N],
    scale: f32,
    peak: f32,
) -> [S::Vector; N] {
    let mut exponents = [simd.splat(-peak); N];
    for n in 0..N {
        exponents[n] = simd.mul_add(simd.load(&scores[n]), simd.splat(scale), exponents[n]);
    }
    // Beside BF16 values, the short series is already 60 times finer than needed.
    exp2_each(simd, exponents, if size_of::<W>() < size_of::<f32>() { 4 } else { 6 })
}
