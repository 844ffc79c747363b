//! Linear layers in BF16 and W8A8.

use std::ops::Range;

use super::static_w8a8::StaticW8a8;
use super::weights::{Weights, bf16_vector, weight_type};
use crate::ascend::cann::{Dtype, Scalar, Stream, Tensor};
use crate::ascend::{Ascend, Fusion};
use crate::{Error, Matrix, Result, WeightFormat};

/// The most inputs or outputs of one int8 product, in whole FRACTAL_NZ blocks.
const MAX_INT8_WIDTH: usize = 65535 / 32 * 32;

/// Some outputs of a layer, from one product.
struct Piece {
    outputs: Range<usize>,
    weight: Tensor,
    /// Of an int8 weight's outputs.
    scales: Option<Tensor>,
    /// Of a static W8A8 layer, in place of those.
    calibrated: Option<StaticW8a8>,
}

pub struct Linear {
    pieces: Vec<Piece>,
    bias: Option<Tensor>,
    /// The first half of the outputs gates the second.
    is_gated: bool,
}

impl Linear {
    pub(in crate::ascend) fn load(device: &Ascend, parts: &[Matrix], format: WeightFormat) -> Result<Self> {
        let (dtype, inputs) = (weight_type(format)?, parts[0].columns);
        let widest = if dtype == Dtype::I8 { MAX_INT8_WIDTH } else { usize::MAX };
        if inputs > widest {
            return Err(Error::Unsupported(format!(
                "an int8 layer may have {widest} inputs on the NPU, not {inputs}"
            )));
        }
        let outputs: usize = parts.iter().map(|part| part.rows).sum();
        let calibration = StaticW8a8::shared_by(parts).filter(|_| dtype == Dtype::I8 && outputs <= widest);
        let piece = |start: usize| {
            let outputs = start..start.saturating_add(widest).min(outputs);
            let Weights { tensor, scales } = Weights::load(device, &[parts], outputs.clone(), dtype)?;
            let calibrated =
                calibration.map(|it| StaticW8a8::load(&device.card, parts, &scales, it)).transpose()?;
            let scales = (dtype == Dtype::I8 && calibrated.is_none())
                .then(|| Tensor::from_host(&device.card, Dtype::F32, &[scales.len()], &scales));
            Ok(Piece { outputs, weight: tensor, scales: scales.transpose()?, calibrated })
        };
        let pieces = (0..outputs).step_by(widest).map(piece).collect::<Result<_>>()?;
        let bias = if calibration.is_some() { None } else { load_bias(device, parts)? };
        Ok(Self { pieces, bias, is_gated: false })
    }

    /// Makes a layer that reads an `[outputs, inputs]` BF16 matrix which is already on the card.
    pub(super) fn sharing(matrix: &Tensor) -> Self {
        let piece = Piece {
            outputs: 0..matrix.shape()[0],
            weight: matrix.transpose(),
            scales: None,
            calibrated: None,
        };
        Self { pieces: vec![piece], bias: None, is_gated: false }
    }

    pub(super) fn gated(self) -> Self {
        Self { is_gated: true, ..self }
    }

    /// Both are dense BF16 matrices with a row for each token, and at least one.
    pub fn apply(&self, device: &Ascend, x: &Tensor, out: &Tensor) -> Result<()> {
        let (stream, rows, width) = (&device.stream, out.shape()[0], out.shape()[1]);
        if !self.is_gated {
            return self.multiply(stream, x, out);
        }
        let both = stream.temp(Dtype::Bf16, &[rows, 2 * width])?;
        self.multiply(stream, x, &both)?;
        device.silu_and_mul(&both, out)
    }

    fn multiply(&self, stream: &Stream, x: &Tensor, out: &Tensor) -> Result<()> {
        if let [whole] = &self.pieces[..] {
            whole.multiply(stream, x, out)?;
        } else {
            for piece in &self.pieces {
                let columns = out.narrow(1, piece.outputs.clone());
                let dense = stream.temp_like(&columns)?;
                piece.multiply(stream, x, &dense)?;
                stream.inplace_copy(&columns, &dense)?;
            }
        }
        self.bias.as_ref().map_or(Ok(()), |bias| stream.add(out, bias, Scalar(1.0), out))
    }
}

impl Ascend {
    /// The first half of each row of `both` gates the second.
    pub(in crate::ascend) fn silu_and_mul(&self, both: &Tensor, out: &Tensor) -> Result<()> {
        let (stream, width) = (&self.stream, out.shape()[1]);
        if self.options.fuses(Fusion::Swiglu) {
            return stream.swiglu(both, -1, out);
        }
        let (gate, up) = (both.narrow(1, 0..width), both.narrow(1, width..2 * width));
        stream.sigmoid(&gate, out)?;
        stream.mul(out, &gate, out)?;
        stream.mul(out, &up, out)
    }
}

impl Piece {
    fn multiply(&self, stream: &Stream, x: &Tensor, out: &Tensor) -> Result<()> {
        let weight = &self.weight;
        if let Some(calibrated) = &self.calibrated {
            return calibrated.multiply(stream, x, weight, out);
        }
        let Some(scales) = &self.scales else {
            return if weight.is_fractal() {
                stream.matmul_nz(x, weight, out, 0)
            } else {
                stream.matmul(x, weight, out, 0)
            };
        };
        let (quantized, x_scales) =
            (stream.temp(Dtype::I8, x.shape())?, stream.temp(Dtype::F32, &x.shape()[..1])?);
        stream.dynamic_quant(x, None, &quantized, &x_scales)?;
        stream.int8_matmul(&quantized, Some(&x_scales), weight, scales, None, out)
    }
}

fn load_bias(device: &Ascend, parts: &[Matrix]) -> Result<Option<Tensor>> {
    let values = || parts.iter().flat_map(|part| part.bias.clone().unwrap_or_else(|| vec![0.0; part.rows]));
    let has_bias = parts.iter().any(|part| part.bias.is_some());
    has_bias.then(|| bf16_vector(&device.card, &values().collect::<Vec<_>>())).transpose()
}
