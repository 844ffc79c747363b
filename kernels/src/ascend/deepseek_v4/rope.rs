//! RoPE as DeepSeek V4 has it: neighbouring pairs, among the last values of a vector.

use super::Pass;
use super::lists::StepList;
use crate::Result;
use crate::ascend::cann::{Dtype, Tensor};

const INTERLEAVED: i64 = 1;

/// Cosines and sines, each `[rows, rotated]`.
pub struct RopeAngles {
    pub cos: Tensor,
    pub sin: Tensor,
}

impl Pass<'_> {
    /// Returns the angles to where each block starts, and those back. At a ratio of 1, a block is a row.
    pub(super) fn rope_angles(&self, has_entries: bool, ratio: usize) -> [RopeAngles; 2] {
        let angles = self.list(StepList::Angles { has_entries, ratio });
        [1, 2].map(|sin| RopeAngles { cos: angles.select(0, 0), sin: angles.select(0, sin) })
    }

    /// Rotates `x` in place. It is dense, with `dim` values to a head.
    pub(super) fn rotate(&self, x: &Tensor, dim: usize, RopeAngles { cos, sin }: &RopeAngles) -> Result<()> {
        let stream = self.stream;
        let rows = cos.shape()[0];
        let rotated = cos.shape()[1];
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
