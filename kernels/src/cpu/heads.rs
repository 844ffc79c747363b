//! Takes single heads out of the fused projection, normed and rotated.

use super::batch::Batch;
use super::cache::MAX_HEAD_DIM;
use super::isa::Simd;
use super::norm::Norm;
use super::pool::Pool;
use super::prefetch::prefetch_now;
use super::rows::Rows;
use super::tile::{LANES, Lanes};
use crate::{Attention, Heads, Rotary};

/// Room for one head. What lies past its channels stays zero.
pub type HeadBuffer = [Lanes; MAX_HEAD_DIM / LANES];
pub const EMPTY_HEAD: HeadBuffer = [[0.0; LANES]; _];

pub fn angles(pool: &mut Pool, rotary: &Rotary, positions: &[usize], out: &mut Rows) {
    let (pairs, blocks) = (rotary.frequencies.len(), out.blocks());
    assert_eq!(out.width(), 2 * pairs);
    pool.run_chunks(out.resize(positions.len()), blocks, |row, lanes| {
        let (cosines, sines) = lanes.as_flattened_mut().split_at_mut(pairs);
        for (pair, frequency) in rotary.frequencies.iter().enumerate() {
            // The product is rounded to `f32`, as it was when the model was trained.
            let (sine, cosine) = (positions[row] as f32 * frequency).sin_cos();
            (cosines[pair], sines[pair]) = (cosine * rotary.scale, sine * rotary.scale);
        }
    });
}

pub type Inputs<'a> = Attention<'a, Rows, Norm, Batch>;

pub struct Projection<'a> {
    pub op: &'a Inputs<'a>,
    pub heads: Heads,
}

impl Projection<'_> {
    #[inline(always)]
    pub fn query<'b>(
        &self,
        simd: impl Simd,
        row: usize,
        head: usize,
        buffer: &'b mut HeadBuffer,
    ) -> &'b [Lanes] {
        let channels = self.copy(row, head, buffer);
        self.position(simd, row, self.op.head_norms.map(|(query, _)| query), channels)
    }

    #[inline(always)]
    pub fn key<'b>(
        &self,
        simd: impl Simd,
        row: usize,
        head: usize,
        buffer: &'b mut HeadBuffer,
    ) -> &'b [Lanes] {
        let channels = self.copy(row, self.heads.query + head, buffer);
        self.position(simd, row, self.op.head_norms.map(|(_, key)| key), channels)
    }

    #[inline(always)]
    pub fn value<'b>(&self, row: usize, head: usize, buffer: &'b mut HeadBuffer) -> &'b [Lanes] {
        self.copy(row, self.heads.query + self.heads.key_value + head, buffer)
    }

    #[inline(always)]
    fn copy<'b>(&self, row: usize, index: usize, buffer: &'b mut HeadBuffer) -> &'b mut [Lanes] {
        let (qkv, dim) = (self.op.qkv, self.heads.dim);
        let head = &qkv.values(row)[index * dim..][..dim];
        // Tasks walk down a column of heads, in strides too long for the hardware to follow.
        prefetch_now(head.as_ptr().wrapping_add(2 * qkv.blocks() * LANES).addr(), size_of_val(head));
        buffer.as_flattened_mut()[..dim].copy_from_slice(head);
        &mut buffer[..dim.div_ceil(LANES)]
    }

    #[inline(always)]
    fn position<'b>(
        &self,
        simd: impl Simd,
        row: usize,
        norm: Option<&Norm>,
        head: &'b mut [Lanes],
    ) -> &'b [Lanes] {
        if let Some(norm) = norm {
            norm.apply(simd, head);
        }
        let pairs = self.heads.dim / 2;
        let (cosines, sines) = self.op.angles.values(row).split_at(pairs);
        let (low, high) = head.as_flattened_mut().split_at_mut(pairs);
        for ((low, high), (cosine, sine)) in low.iter_mut().zip(high).zip(cosines.iter().zip(sines)) {
            (*low, *high) = (*low * cosine - *high * sine, *high * cosine + *low * sine);
        }
        head
    }
}
