//! Passes over a whole row of logits in host memory, for sampling.

use std::f32::consts::LOG2_E;

use super::math::{exp2, largest, split};
use super::{Isa, Simd, vectorised, with_simd};

/// The largest value of this many vectors is found in one go. Only the winning group is searched for the index.
const GROUP: usize = 64;

impl Isa {
    /// Returns the index and value of the first largest entry, passing over NaN. The value is negative
    /// infinity if there is nothing larger.
    pub fn argmax(self, values: &[f32]) -> (usize, f32) {
        with_simd!(self, simd => vectorised!(simd, {
            let (whole, last) = split(values, f32::NEG_INFINITY);
            let mut start = 0;
            let mut best_start = 0;
            let mut best = f32::NEG_INFINITY;
            for group in whole.chunks(GROUP).chain([&[last][..]]) {
                let value = largest(simd, group);
                if value > best {
                    best_start = start;
                    best = value;
                }
                start += group.as_flattened().len();
            }
            (best_start + values[best_start..].iter().position(|&value| value == best).unwrap_or(0), best)
        }))
    }

    /// Sets `weights[i]` to `exp((logits[i] - peak) / temperature)`, and returns their sum.
    pub fn softmax_weights(self, logits: &[f32], peak: f32, temperature: f32, weights: &mut [f32]) -> f32 {
        assert_eq!(logits.len(), weights.len());
        with_simd!(self, simd => vectorised!(simd, {
            let peak = simd.splat(peak);
            let scale = simd.splat(LOG2_E / temperature);
            let (whole, last) = split(logits, f32::NEG_INFINITY);
            let (whole_weights, rest) = weights.as_chunks_mut();
            let mut last_weights = last;
            let mut total = simd.splat(0.0);
            for (logits, weights) in whole.iter().zip(whole_weights).chain([(&last, &mut last_weights)]) {
                let weight = exp2(simd, simd.mul(simd.sub(simd.load(logits), peak), scale));
                total = simd.add(total, weight);
                *weights = simd.lanes(weight);
            }
            rest.copy_from_slice(&last_weights[..rest.len()]);
            simd.sum_lanes(total)
        }))
    }
}
