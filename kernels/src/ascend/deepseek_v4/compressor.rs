//! Compressors: each block of tokens is pooled into one entry, with a softmax for every channel.

use super::Pass;
use super::lists::StepList;
use super::rope::RopeAngles;
use super::store::Store;
use crate::Result;
use crate::ascend::Ascend;
use crate::ascend::cann::{Dtype, Scalar, Tensor};
use crate::ascend::device::weights::{bf16_matrix, bf16_vector, f32_tensor};
use crate::ops::deepseek_v4::CompressorWeights;

const INTERLEAVED: i64 = 2;
/// The state is addressed by position.
const PAGED_STATE: i64 = 1;

pub struct Compressor {
    ratio: usize,
    /// The rows that give values, then those that give scores.
    projection: Tensor,
    position_bias: Tensor,
    norm: Tensor,
}

impl Compressor {
    pub(super) fn load(device: &Ascend, weights: &CompressorWeights) -> Result<Self> {
        let CompressorWeights { ratio, values, scores, format, position_bias, norm, .. } = weights;
        Ok(Self {
            ratio: *ratio,
            projection: bf16_matrix(device, &[values.clone(), scores.clone()], *format)?,
            position_bias: f32_tensor(device, &[*ratio, scores.rows], position_bias)?,
            norm: bf16_vector(&device.card, norm)?,
        })
    }

    pub(super) fn run(&self, pass: Pass, input: &Tensor, state: &Store, entries: &Store) -> Result<()> {
        let [angles, _] = pass.rope_angles(true, self.ratio);
        let pooled = pass.stream.temp(Dtype::Bf16, &[angles.cos.shape()[0], self.dim()])?;
        if pass.work.is_fused {
            self.pool_fused(pass, input, state, &angles, &pooled)?;
        } else {
            self.record(pass, input, state)?;
            self.pool(pass, state, &pooled)?;
            pass.rotate(&pooled, self.dim(), &angles)?;
        }
        entries.write(pass, &pooled)
    }

    fn dim(&self) -> usize {
        self.norm.elements()
    }

    /// Returns the width of a token's values, which is also that of its scores.
    fn width(&self) -> usize {
        self.position_bias.shape()[1]
    }

    fn pool_fused(
        &self,
        pass: Pass,
        input: &Tensor,
        state: &Store,
        angles: &RopeAngles,
        out: &Tensor,
    ) -> Result<()> {
        let width = self.width();
        let values = self.projection.narrow(0, 0..width);
        let scores = self.projection.narrow(0, width..2 * width);
        let [table, bounds, starts] =
            [StepList::StateTable(state.paging), StepList::RowBounds, StepList::Starts]
                .map(|list| pass.list(list));
        let [rotated, ratio, halves, page_len] =
            [pass.shape.rotated(), self.ratio, width / self.dim(), state.paging.page_rows * 2 * width]
                .map(|size| size as i64);
        #[rustfmt::skip]
        return pass.stream.compress(
            input, &values, &scores, &state.pages, &self.position_bias, &self.norm, &angles.sin, &angles.cos,
            Some(&table), Some(&bounds), None, Some(&starts),
            rotated, ratio, halves, pass.shape.norm_epsilon.into(), INTERLEAVED, PAGED_STATE, page_len, out,
        );
    }

    /// Adds each row's values and scores to `state`.
    fn record(&self, pass: Pass, input: &Tensor, state: &Store) -> Result<()> {
        let stream = pass.stream;
        let rows = input.shape()[0];
        let width = self.width();
        let projected = stream.temp(Dtype::Bf16, &[rows, 2 * width])?;
        stream.matmul(input, &self.projection.transpose(), &projected, 0)?;
        let projected = stream.converted(&projected, Dtype::F32)?;
        let scores = projected.narrow(1, width..2 * width);
        let bias = stream.temp(Dtype::F32, &[rows, width])?;
        stream.index_select(
            &self.position_bias,
            0,
            &pass.list(StepList::Offsets { ratio: self.ratio }),
            &bias,
        )?;
        stream.add(&scores, &bias, Scalar(1.0), &scores)?;
        state.write(pass, &projected)
    }

    /// Makes the entry of each block that ends in the batch, but for its rotation.
    fn pool(&self, pass: Pass, state: &Store, out: &Tensor) -> Result<()> {
        let stream = pass.stream;
        let blocks = out.shape()[0];
        let dim = self.dim();
        let indices = pass.list(StepList::Candidates { state: state.paging, ratio: self.ratio });
        let candidates = stream.temp(Dtype::F32, &[indices.elements(), dim])?;
        stream.index_select(
            &state.pages.reshape(&[state.pages.elements() / dim, dim]),
            0,
            &indices,
            &candidates,
        )?;
        let candidates = candidates.split(0, &[2, blocks, indices.elements() / 2 / blocks]);
        let values = candidates.select(0, 0);
        let scores = candidates.select(0, 1);

        let weighed = stream.temp_like(&scores)?;
        let sums = stream.temp(Dtype::F32, out.shape())?;
        stream.softmax(&scores, 1, &weighed)?;
        stream.mul(&weighed, &values, &weighed)?;
        stream.sum(&weighed, &[1], false, Dtype::F32, &sums)?;
        let sums = stream.converted(&sums, Dtype::Bf16)?;
        let unused = stream.temp(Dtype::F32, &[blocks, 1])?;
        stream.rms_norm(&sums, &self.norm, pass.shape.norm_epsilon.into(), out, &unused)
    }
}
