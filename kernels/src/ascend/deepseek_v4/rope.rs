//! RoPE as DeepSeek V4 has it: neighbouring pairs, among the last values of a vector.

use super::Pass;
use super::lists::List;
use crate::Result;
use crate::ascend::cann::{Dtype, Tensor};

const INTERLEAVED: i64 = 1;

/// Cosines and sines, each `[rows, rotated]`.
pub struct Turn {
    pub cos: Tensor,
    pub sin: Tensor,
}

impl Pass<'_> {
    /// To where each block starts, and back. At a ratio of 1, a block is a row.
    pub(super) fn turns(&self, has_entries: bool, ratio: usize) -> [Turn; 2] {
        let angles = self.list(List::Angles { has_entries, ratio });
        [1, 2].map(|sin| Turn { cos: angles.select(0, 0), sin: angles.select(0, sin) })
    }

    /// In place. `x` is dense, with `dim` values to a head.
    pub(super) fn rotate(&self, x: &Tensor, dim: usize, Turn { cos, sin }: &Turn) -> Result<()> {
        let (stream, rows, rotated) = (self.stream, cos.shape()[0], cos.shape()[1]);
        let heads = x.elements() / rows / dim;
        if self.work.is_fused {
            let [cos, sin] = [cos, sin].map(|table| table.reshape(&[rows, 1, 1, rotated]));
            let part = [(dim - rotated) as i64, dim as i64];
            return stream.rotate_part(&x.reshape(&[rows, 1, heads, dim]), &cos, &sin, INTERLEAVED, &part);
        }
        let [cos, sin] = [cos, sin].map(|table| table.reshape(&[1, rows, 1, rotated]));
        let part = x.reshape(&[1, rows, heads, dim]).narrow(3, dim - rotated..dim);
        let widened = stream.converted(&part, Dtype::F32)?;
        let turned = stream.temp_like(&widened)?;
        stream.rotary(&widened, &cos, &sin, INTERLEAVED, &turned)?;
        stream.cast(&turned, x.dtype(), &part)
    }
}
