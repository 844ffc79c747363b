//! The Hadamard transform, which makes rows easier to quantize.
//!
//! A few channels of a trained model are far larger than the rest, and a row's one scale is spent on
//! them. The transform spreads each channel over 16. It is a rotation, so weights and inputs
//! that are both transformed have the same product as before; and it is its own inverse.

use crate::cpu::isa::Simd;
use crate::cpu::isa::tile::{LANES, Lanes};

/// Transforms each SIMD lane across four neighbouring vectors, and then across four such groups. What is left over
/// after the last whole group is not touched.
#[inline(always)]
pub fn hadamard(simd: impl Simd, row: &mut [f32]) {
    let vectors = row.as_chunks_mut::<LANES>().0;
    butterflies::<1>(simd, vectors);
    butterflies::<4>(simd, vectors);
}

#[inline(always)]
fn butterflies<const STRIDE: usize>(simd: impl Simd, vectors: &mut [Lanes]) {
    let half = simd.splat(0.5);
    for group in vectors.chunks_exact_mut(4 * STRIDE) {
        for i in 0..STRIDE {
            let (a, b) = (simd.load(&group[i]), simd.load(&group[i + STRIDE]));
            let (c, d) = (simd.load(&group[i + 2 * STRIDE]), simd.load(&group[i + 3 * STRIDE]));
            let (a, b, c, d) = (simd.add(a, b), simd.sub(a, b), simd.add(c, d), simd.sub(c, d));
            let mixed = [simd.add(a, c), simd.add(b, d), simd.sub(a, c), simd.sub(b, d)];
            for n in 0..4 {
                group[i + n * STRIDE] = simd.lanes(simd.mul(mixed[n], half));
            }
        }
    }
}
