//! The peak rate of multiplication, which is the compute roofline of the kernel benchmarks.

use std::hint::black_box;

use bytemuck::Zeroable;

use super::tile::{LANES, Tile, Weight, with_weight};
use super::{Dot, Isa, vectorised, with_simd};
use crate::WeightFormat;

impl Isa {
    /// Multiplies for some milliseconds, with every operand in the L1 cache and enough sums to
    /// keep the multipliers busy. Returns the operations done, two for each multiply-add.
    pub fn multiply_at_peak(self, format: WeightFormat) -> usize {
        with_simd!(self, simd => with_weight!(format, W => run_peak_loop::<_, W>(simd)))
    }
}

fn run_peak_loop<S: Dot<W>, W: Weight>(simd: S) -> usize {
    if S::ROOMY { peak_loop::<S, W, 8, 2>(simd) } else { peak_loop::<S, W, 4, 1>(simd) }
}

fn peak_loop<S: Dot<W>, W: Weight, const R: usize, const N: usize>(simd: S) -> usize {
    const BLOCKS: usize = 100_000;
    #[repr(align(64))]
    struct Aligned<T>(T);
    let tiles: Aligned<[Tile<W>; N]> = Aligned(Zeroable::zeroed());
    let inputs = [[S::Input::zeroed(); LANES]; R];
    vectorised!(simd, {
        let mut sums = [[simd.splat(0.0); N]; R];
        for _ in 0..BLOCKS {
            let (inputs, tiles) = black_box((&inputs, &tiles));
            simd.accumulate(&mut sums, inputs, tiles.0.each_ref());
        }
        black_box(sums);
    });
    2 * BLOCKS * R * N * LANES * LANES
}
