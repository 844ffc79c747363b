//! AVX-512 with the BF16 and VNNI dot products: Zen 4, Sapphire Rapids and later.

use std::arch::x86_64::*;
use std::mem::transmute;

use half::bf16;

use super::{Dot, Simd, accumulate_floats};
use crate::cpu::tile::{LANES, Lanes, Tile, words};

#[derive(Clone, Copy, Debug)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512bf16")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}

/// For intrinsics that touch no memory, and casts between vectors and arrays of the same size.
macro_rules! avx512 {
    ($body:expr) => {
        // SAFETY: the caller holds an `Avx512`, so the instructions exist. All bit patterns are valid.
        unsafe { $body }
    };
}

impl Simd for Avx512 {
    type Vector = __m512;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni")]
        fn run<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        avx512!(run(work))
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        avx512!(_mm512_set1_ps(value))
    }

    #[inline(always)]
    fn load(self, lanes: &Lanes) -> __m512 {
        avx512!(transmute::<Lanes, __m512>(*lanes))
    }

    #[inline(always)]
    fn lanes(self, vector: __m512) -> Lanes {
        avx512!(transmute::<__m512, Lanes>(vector))
    }

    #[inline(always)]
    fn add(self, a: __m512, b: __m512) -> __m512 {
        avx512!(_mm512_add_ps(a, b))
    }

    #[inline(always)]
    fn sub(self, a: __m512, b: __m512) -> __m512 {
        avx512!(_mm512_sub_ps(a, b))
    }

    #[inline(always)]
    fn mul(self, a: __m512, b: __m512) -> __m512 {
        avx512!(_mm512_mul_ps(a, b))
    }

    #[inline(always)]
    fn div(self, a: __m512, b: __m512) -> __m512 {
        avx512!(_mm512_div_ps(a, b))
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        avx512!(_mm512_fmadd_ps(a, b, c))
    }

    #[inline(always)]
    fn max(self, a: __m512, b: __m512) -> __m512 {
        avx512!(_mm512_max_ps(a, b))
    }

    #[inline(always)]
    fn min(self, a: __m512, b: __m512) -> __m512 {
        avx512!(_mm512_min_ps(a, b))
    }

    #[inline(always)]
    fn into_exponent(self, a: __m512) -> __m512 {
        avx512!(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a))))
    }

    #[inline(always)]
    fn sum_lanes(self, a: __m512) -> f32 {
        avx512!(_mm512_reduce_add_ps(a))
    }

    #[inline(always)]
    fn max_lane(self, a: __m512) -> f32 {
        avx512!(_mm512_reduce_max_ps(a))
    }
}

// Of 32 registers, 24 hold sums: 12 rows by 2 strips, or 6 by 4.
const ROWS: usize = 12;
const SUMS: usize = 24;

impl Dot<f32> for Avx512 {
    type Input = f32;
    const ROWS: usize = ROWS;
    const SUMS: usize = SUMS;

    #[inline(always)]
    fn encode(self, values: __m512) -> Lanes {
        self.lanes(values)
    }

    #[inline(always)]
    fn accumulate<const R: usize, const N: usize>(
        self,
        sums: &mut [[__m512; N]; R],
        inputs: &[Lanes; R],
        tiles: [&Tile<f32>; N],
    ) {
        accumulate_floats(self, sums, inputs, tiles);
    }
}

type Line = [[u8; 4]; LANES];

impl Dot<bf16> for Avx512 {
    type Input = bf16;
    const ROWS: usize = ROWS;
    const SUMS: usize = SUMS;

    #[inline(always)]
    fn encode(self, values: __m512) -> [bf16; LANES] {
        avx512!(transmute::<__m256bh, [bf16; LANES]>(_mm512_cvtneps_pbh(values)))
    }

    #[inline(always)]
    fn accumulate<const R: usize, const N: usize>(
        self,
        sums: &mut [[__m512; N]; R],
        inputs: &[[bf16; LANES]; R],
        tiles: [&Tile<bf16>; N],
    ) {
        for line in 0..LANES / 2 {
            for r in 0..R {
                let pair: i32 = bytemuck::cast(inputs[r].as_chunks::<2>().0[line]);
                let pair = avx512!(transmute::<__m512i, __m512bh>(_mm512_set1_epi32(pair)));
                for n in 0..N {
                    let weights = avx512!(transmute::<Line, __m512bh>(words(tiles[n])[line]));
                    sums[r][n] = avx512!(_mm512_dpbf16_ps(sums[r][n], pair, weights));
                }
            }
        }
    }
}

/// VNNI multiplies unsigned by signed bytes, so inputs are stored plus 128 and `decode` takes it off.
impl Dot<i8> for Avx512 {
    type Input = u8;
    const ROWS: usize = ROWS;
    const SUMS: usize = SUMS;

    #[inline(always)]
    fn encode(self, values: __m512) -> [u8; LANES] {
        let shifted = avx512!(_mm512_add_epi32(_mm512_cvtps_epi32(values), _mm512_set1_epi32(128)));
        avx512!(transmute::<__m128i, [u8; LANES]>(_mm512_cvtepi32_epi8(shifted)))
    }

    #[inline(always)]
    fn accumulate<const R: usize, const N: usize>(
        self,
        sums: &mut [[__m512; N]; R],
        inputs: &[[u8; LANES]; R],
        tiles: [&Tile<i8>; N],
    ) {
        for line in 0..LANES / 4 {
            for r in 0..R {
                let quad = avx512!(_mm512_set1_epi32(i32::from_ne_bytes(inputs[r].as_chunks().0[line])));
                for n in 0..N {
                    let weights = avx512!(transmute::<Line, __m512i>(words(tiles[n])[line]));
                    let sum = avx512!(_mm512_dpbusd_epi32(_mm512_castps_si512(sums[r][n]), quad, weights));
                    sums[r][n] = avx512!(_mm512_castsi512_ps(sum));
                }
            }
        }
    }

    #[inline(always)]
    fn decode(self, sum: __m512, weight_sums: &[i32; LANES]) -> __m512 {
        let excess = avx512!(_mm512_slli_epi32::<7>(transmute::<[i32; LANES], __m512i>(*weight_sums)));
        avx512!(_mm512_cvtepi32_ps(_mm512_sub_epi32(_mm512_castps_si512(sum), excess)))
    }
}
