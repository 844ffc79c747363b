//! Hyper-connections: how a sublayer's input is read from the streams, and its output written to them.

use crate::Result;
use crate::ascend::Ascend;
use crate::ascend::cann::{Dtype, Scalar, Stream, Tensor};
use crate::ascend::device::weights::{f32_matrix, f32_tensor};
use crate::ascend::device::{Linear, Norm};
use crate::ascend::runtime::Rows;
use crate::ops::deepseek_v4::{HyperConnectionWeights, Shape};

/// A hyper-connection's weights, all in `f32`.
pub struct HyperConnection {
    mix: Tensor,
    base: Tensor,
    scales: Tensor,
    /// For each row of `mix`, this has the scale of its part.
    row_scales: Tensor,
}

impl HyperConnection {
    pub(super) fn load(device: &Ascend, shape: &Shape, weights: &HyperConnectionWeights) -> Result<Self> {
        let HyperConnectionWeights { mix, base, scales } = weights;
        let row_scales: Vec<_> = (0..base.len()).map(|row| scales[(row / shape.streams).min(2)]).collect();
        let vector = |values: &[f32]| f32_tensor(device, &[values.len()], values);
        Ok(Self {
            mix: f32_matrix(device, mix)?,
            base: vector(base)?,
            scales: vector(scales)?,
            row_scales: vector(&row_scales)?,
        })
    }

    /// The hyper-connection before the LM head only reads.
    pub(super) fn writes(&self) -> bool {
        self.scales.elements() > 1
    }
}

pub struct Streams {
    count: usize,
    /// Each token's streams, side by side.
    pub rows: Rows,
    /// The last read settles how much each stream gets of the sublayer's output, and of each stream.
    written: Tensor,
    mixed: Tensor,
    /// The weights of a norm over all of a token's streams.
    ones: Tensor,
}

impl Streams {
    pub fn new(device: &mut Ascend, shape: &Shape, tokens: usize) -> Result<Self> {
        let count = shape.streams;
        let width = shape.streams * shape.hidden;
        let mut rows = Rows::new(device, tokens, width)?;
        // The padding rows of a draft pass start from whatever is here.
        let all = device.resize(&mut rows, tokens);
        device.stream.zero(&all)?;
        Ok(Self {
            count,
            rows,
            written: Tensor::new(&device.card, Dtype::F32, &[tokens, count])?,
            mixed: Tensor::new(&device.card, Dtype::F32, &[tokens, count, count])?,
            ones: f32_tensor(device, &[width], &vec![1.0; width])?,
        })
    }

    pub fn tokens(&self) -> usize {
        self.rows.len()
    }

    /// Returns the streams as `[tokens, streams, hidden]`.
    fn tensor(&self) -> Tensor {
        let rows = self.rows.tensor();
        rows.split(1, &[self.count, rows.shape()[1] / self.count])
    }

    fn factors(&self) -> [Tensor; 2] {
        [&self.written, &self.mixed].map(|all| all.narrow(0, 0..self.tokens()))
    }

    pub fn fill(&mut self, device: &mut Ascend, rows: &Rows) -> Result<()> {
        device.resize(&mut self.rows, rows.len());
        if rows.is_empty() {
            Ok(())
        } else {
            device.stream.inplace_copy(&self.tensor(), &for_every_stream(&rows.tensor()))
        }
    }

    pub fn project(&mut self, device: &mut Ascend, norm: &Norm, linear: &Linear, added: &Rows) -> Result<()> {
        let rows = device.resize(&mut self.rows, added.len());
        if added.is_empty() {
            return Ok(());
        }
        let stream = &device.stream;
        let streams = self.tensor();
        let each = rows.reshape(&[added.len() * self.count, streams.shape()[2]]);
        let normed = stream.temp_like(&each)?;
        norm.apply(stream, &each, &normed)?;
        linear.apply(device, &normed, &each)?;
        stream.add(&streams, &for_every_stream(&added.tensor()), Scalar(1.0), &streams)
    }

    pub fn read_fused(
        &self,
        stream: &Stream,
        shape: &Shape,
        connection: &HyperConnection,
        out: &Tensor,
    ) -> Result<()> {
        let [written, mixed] = self.factors();
        let HyperConnection { mix, base, scales, .. } = connection;
        let count = self.count as i64;
        let rounds = shape.sinkhorn_rounds as i64;
        let epsilon = shape.stream_epsilon.into();
        let norm_epsilon = shape.norm_epsilon.into();
        stream.read_streams(
            &self.tensor(),
            mix,
            scales,
            base,
            count,
            rounds,
            epsilon,
            norm_epsilon,
            out,
            &written,
            &mixed,
        )
    }

    pub fn write_fused(&self, stream: &Stream, output: &Tensor) -> Result<()> {
        let streams = self.tensor();
        let [written, mixed] = self.factors();
        let new = stream.temp_like(&streams)?;
        let [output, old, written, mixed, out] =
            [output, &streams, &written, &mixed, &new].map(|tensor| tensor.split(0, &[1, self.tokens()]));
        stream.write_streams(&output, &old, &written, &mixed, &out)?;
        stream.copy(&new, &streams)
    }

    pub fn read(
        &self,
        stream: &Stream,
        shape: &Shape,
        connection: &HyperConnection,
        out: &Tensor,
    ) -> Result<()> {
        let tokens = self.tokens();
        let count = self.count;
        let epsilon = Scalar(shape.stream_epsilon);
        let streams = stream.converted(&self.tensor(), Dtype::F32)?;
        let scores = self.scores(stream, shape, connection, &streams)?;

        let read = stream.temp(Dtype::F32, &[tokens, count])?;
        stream.sigmoid(&scores.narrow(1, 0..count), &read)?;
        stream.adds(&read, epsilon, Scalar(1.0), &read)?;
        let sum = stream.temp(Dtype::F32, &[tokens, 1, shape.hidden])?;
        stream.batch_matmul(&for_every_stream(&read), &streams, &sum, 0)?;
        stream.cast(&sum.select(1, 0), Dtype::Bf16, out)?;
        if !connection.writes() {
            return Ok(());
        }

        let [written, mixed] = self.factors();
        stream.sigmoid(&scores.narrow(1, count..2 * count), &written)?;
        stream.muls(&written, Scalar(2.0), &written)?;
        stream.softmax(
            &scores.narrow(1, 2 * count..(2 + count) * count).split(1, &[count, count]),
            2,
            &mixed,
        )?;
        stream.adds(&mixed, epsilon, Scalar(1.0), &mixed)?;
        // Sinkhorn's rounds: columns and rows in turn are made to sum to 1. The softmax was the first half round.
        let sums = stream.temp(Dtype::F32, &[tokens, count])?;
        for axis in [1, 2].into_iter().cycle().take((2 * shape.sinkhorn_rounds).saturating_sub(1)) {
            let sums = sums.reshape(mixed.narrow(axis, 0..1).shape());
            stream.sum(&mixed, &[axis as i64], true, Dtype::F32, &sums)?;
            stream.adds(&sums, epsilon, Scalar(1.0), &sums)?;
            stream.div(&mixed, &sums, &mixed)?;
        }
        Ok(())
    }

    /// Returns the `[tokens, rows of the mix]` scores that the factors are made from.
    fn scores(
        &self,
        stream: &Stream,
        shape: &Shape,
        connection: &HyperConnection,
        streams: &Tensor,
    ) -> Result<Tensor> {
        let tokens = self.tokens();
        let flat = streams.reshape(self.rows.tensor().shape());
        let scores = stream.temp(Dtype::F32, &[tokens, connection.base.elements()])?;
        let normed = stream.temp_like(&flat)?;
        let unused = stream.temp(Dtype::F32, &[tokens, 1])?;
        stream.rms_norm(&flat, &self.ones, shape.norm_epsilon.into(), &normed, &unused)?;
        stream.matmul(&normed, &connection.mix.transpose(), &scores, 0)?;
        stream.mul(&scores, &connection.row_scales, &scores)?;
        stream.add(&scores, &connection.base, Scalar(1.0), &scores)?;
        Ok(scores)
    }

    pub fn write(&self, stream: &Stream, output: &Tensor) -> Result<()> {
        let streams = self.tensor();
        let [written, mixed] = self.factors();
        let old = stream.converted(&streams, Dtype::F32)?;
        let new = stream.temp_like(&old)?;
        stream.batch_matmul(&mixed.transpose(), &old, &new, 0)?;
        let output = stream.converted(output, Dtype::F32)?;
        let added = old;
        stream.mul(&written.split(1, &[self.count, 1]), &for_every_stream(&output), &added)?;
        stream.add(&new, &added, Scalar(1.0), &new)?;
        stream.cast(&new, Dtype::Bf16, &streams)
    }
}

/// Returns `rows` as `[tokens, 1, width]`, which broadcasts over the streams.
fn for_every_stream(rows: &Tensor) -> Tensor {
    rows.split(1, &[1, rows.shape()[1]])
}
