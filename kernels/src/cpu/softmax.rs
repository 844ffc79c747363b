//! One row's softmax, taken a stretch of scores at a time.

use super::isa::Dot;
use super::math::{exp2, exp2_each, largest};
use super::tile::{LANES, Lanes, Weight};

#[derive(Clone, Copy)]
pub struct Softmax {
    /// The largest score. Weights are relative to it.
    peak: f32,
    /// The sum of the weights, not yet folded across lanes.
    pub total: Lanes,
    /// What the last change of `peak` multiplies earlier sums by.
    pub correction: f32,
}

impl Softmax {
    pub const EMPTY: Self = Self { peak: f32::NEG_INFINITY, total: [0.0; LANES], correction: 0.0 };

    /// Takes in the first `visible` of `scores`, and gives `keep` the weights of each vector of them,
    /// to be multiplied by values of type `W`.
    #[inline(always)]
    pub fn extend<S: Dot<W>, W: Weight>(
        &mut self,
        simd: S,
        scale: f32,
        scores: &mut [Lanes],
        visible: usize,
        mut keep: impl FnMut(usize, S::Vector),
    ) {
        if visible < scores.len() * LANES {
            scores.as_flattened_mut()[visible..].fill(f32::NEG_INFINITY);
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
