//! The products of attention and the indexer, where all heads of a token read the same cached rows.
//!
//! A vector holds 16 heads. Rows are gathered a *segment* at a time and broadcast value by value, so
//! neither product needs them transposed, and a softmax needs no sums across lanes.

use super::store::Store;
use crate::cpu::isa::Dot;
use crate::cpu::isa::tile::{LANES, Lanes};

/// At the real width, a segment and the queries stay in the L2 cache.
pub const SEGMENT: usize = 64;

/// A vector for each channel, with a lane for each of 16 heads.
pub type Channels = [Lanes];

/// One thread's memory for attention and the indexer.
#[derive(Default)]
pub struct HeadScratch {
    pub queries: Vec<Lanes>,
    pub outputs: Vec<Lanes>,
    pub segment: Segment,
}

/// Turns up to 16 heads, one after another in `heads`, into `channels`. Lanes without a head are zero.
#[inline(always)]
pub fn transpose(heads: &[f32], channels: &mut Channels) {
    channels.fill([0.0; LANES]);
    for (lane, head) in heads.chunks_exact(channels.len()).take(LANES).enumerate() {
        for (channel, &value) in channels.iter_mut().zip(head) {
            channel[lane] = value;
        }
    }
}

/// Some cached rows, gathered as float32.
#[derive(Default)]
pub struct Segment {
    rows: Vec<Lanes>,
    /// The number of vectors from one row to the next is one more than in a row, or a column would share a cache set.
    stride: usize,
    len: usize,
}

impl Segment {
    /// Takes the rows of `store` with these indices: at least one, and at most [`SEGMENT`].
    #[inline(always)]
    pub fn gather(&mut self, store: &Store, pages: &[u32], indices: impl ExactSizeIterator<Item = usize>) {
        let blocks = store.shape.width / LANES;
        self.stride = blocks + 1;
        self.len = indices.len();
        if self.rows.len() < SEGMENT * self.stride {
            self.rows.resize(SEGMENT * self.stride, [0.0; LANES]);
        }
        for (row, index) in self.rows.chunks_exact_mut(self.stride).zip(indices) {
            store.read(pages, index, &mut row[..blocks]);
        }
    }

    /// Returns each row's dot product with each head.
    #[inline(always)]
    pub fn scores<'a, S: Dot<f32>>(
        &self,
        simd: S,
        queries: &Channels,
        out: &'a mut [Lanes; SEGMENT],
    ) -> &'a mut [Lanes] {
        if const { S::ROWS >= 8 } {
            self.score_by::<S, 8>(simd, queries, out);
        } else {
            self.score_by::<S, 4>(simd, queries, out);
        }
        &mut out[..self.len]
    }

    /// Computes `outputs = outputs * correction + Σ weight · row`.
    #[inline(always)]
    pub fn accumulate<S: Dot<f32>>(
        &self,
        simd: S,
        weights: &[Lanes],
        correction: S::Vector,
        outputs: &mut Channels,
    ) {
        if const { S::ROWS >= 8 } {
            self.accumulate_by::<S, 8>(simd, weights, correction, outputs);
        } else {
            self.accumulate_by::<S, 4>(simd, weights, correction, outputs);
        }
    }

    /// The last pass may run over rows that are left from before. Their scores are never read.
    #[inline(always)]
    fn score_by<S: Dot<f32>, const R: usize>(&self, simd: S, queries: &Channels, out: &mut [Lanes]) {
        let queries = queries.as_chunks::<LANES>().0;
        for first in (0..self.len).step_by(R) {
            let rows: [&[Lanes]; R] =
                std::array::from_fn(|r| &self.rows[(first + r) * self.stride..][..queries.len()]);
            let mut sums = [simd.splat(0.0); R];
            for (block, queries) in queries.iter().enumerate() {
                for (channel, query) in queries.iter().enumerate() {
                    for r in 0..R {
                        sums[r] =
                            simd.mul_add(simd.splat(rows[r][block][channel]), simd.load(query), sums[r]);
                    }
                }
            }
            for r in 0..R {
                out[first + r] = simd.lanes(sums[r]);
            }
        }
    }

    #[inline(always)]
    fn accumulate_by<S: Dot<f32>, const R: usize>(
        &self,
        simd: S,
        weights: &[Lanes],
        correction: S::Vector,
        outputs: &mut Channels,
    ) {
        for (pass, outputs) in outputs.as_chunks_mut::<R>().0.iter_mut().enumerate() {
            let mut sums = [simd.splat(0.0); R];
            for r in 0..R {
                sums[r] = simd.mul(simd.load(&outputs[r]), correction);
            }
            for (row, weight) in self.rows.chunks_exact(self.stride).zip(weights) {
                let values = &row.as_flattened().as_chunks::<R>().0[pass];
                for r in 0..R {
                    sums[r] = simd.mul_add(simd.splat(values[r]), simd.load(weight), sums[r]);
                }
            }
            for r in 0..R {
                outputs[r] = simd.lanes(sums[r]);
            }
        }
    }
}
