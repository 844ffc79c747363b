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
struct OutputSlice {
    outputs: Range<usize>,
    weight: Tensor,
    /// The scales of an int8 weight's output channels.
    scales: Option<Tensor>,
    /// A static W8A8 layer has this in place of `scales`.
    static_w8a8: Option<StaticW8a8>,
}

pub struct Linear {
    slices: Vec<OutputSlice>,
    bias: Option<Tensor>,
    /// Whether the first half of the outputs gates the second.
    is_gated: bool,
}

impl Linear {
    pub(in crate::ascend) fn load(device: &Ascend, parts: &[Matrix], format: WeightFormat) -> Result<Self> {
        let dtype = weight_type(format)?;
        let inputs = parts[0].columns;
        let widest = if dtype == Dtype::I8 { MAX_INT8_WIDTH } else { usize::MAX };
        if inputs > widest {
            return Err(Error::Unsupported(format!(
                "an int8 layer may have {widest} inputs on the NPU, not {inputs}"
            )));
        }
        let outputs: usize = parts.iter().map(|part| part.rows).sum();
        let calibration = StaticW8a8::shared_by(parts).filter(|_| dtype == Dtype::I8 && outputs <= widest);
        let slice = |start: usize| {
            let outputs = start..start.saturating_add(widest).min(outputs);
            let Weights { tensor, scales } = Weights::load(device, &[parts], outputs.clone(), dtype)?;
            let static_w8a8 =
                calibration.map(|it| StaticW8a8::load(&device.card, parts, &scales, it)).transpose()?;
            let scales = (dtype == Dtype::I8 && static_w8a8.is_none())
                .then(|| Tensor::from_host(&device.card, Dtype::F32, &[scales.len()], &scales));
            Ok(OutputSlice { outputs, weight: tensor, scales: scales.transpose()?, static_w8a8 })
        };
        let slices = (0..outputs).step_by(widest).map(slice).collect::<Result<_>>()?;
        let bias = if calibration.is_some() { None } else { load_bias(device, parts)? };
        Ok(Self { slices, bias, is_gated: false })
    }

    /// Makes a layer that reads an `[outputs, inputs]` BF16 matrix which is already on the card.
    pub(super) fn sharing(matrix: &Tensor) -> Self {
        let slice = OutputSlice {
            outputs: 0..matrix.shape()[0],
            weight: matrix.transpose(),
            scales: None,
            static_w8a8: None,
        };
        Self { slices: vec![slice], bias: None, is_gated: false }
    }

    pub(super) fn gated(self) -> Self {
        Self { is_gated: true, ..self }
    }

    /// `x` and `out` are dense BF16 matrices with a row for each token, and at least one.
    pub fn apply(&self, device: &Ascend, x: &Tensor, out: &Tensor) -> Result<()> {
        let stream = &device.stream;
        let rows = out.shape()[0];
        let width = out.shape()[1];
        if !self.is_gated {
            return self.multiply(stream, x, out);
        }
        let gate_up = stream.temp(Dtype::Bf16, &[rows, 2 * width])?;
        self.multiply(stream, x, &gate_up)?;
        device.silu_and_mul(&gate_up, out)
    }

    fn multiply(&self, stream: &Stream, x: &Tensor, out: &Tensor) -> Result<()> {
        if let [whole] = &self.slices[..] {
            whole.multiply(stream, x, out)?;
        } else {
            for slice in &self.slices {
                let columns = out.narrow(1, slice.outputs.clone());
                let dense = stream.temp_like(&columns)?;
                slice.multiply(stream, x, &dense)?;
                stream.inplace_copy(&columns, &dense)?;
            }
        }
        if let Some(bias) = &self.bias {
            stream.add(out, bias, Scalar(1.0), out)?;
        }
        Ok(())
    }
}

impl Ascend {
    /// Computes SwiGLU: the first half of each row of `gate_up` gates the second.
    pub(in crate::ascend) fn silu_and_mul(&self, gate_up: &Tensor, out: &Tensor) -> Result<()> {
        let stream = &self.stream;
        let width = out.shape()[1];
        if self.options.fuses(Fusion::Swiglu) {
            return stream.swiglu(gate_up, -1, out);
        }
        let gate = gate_up.narrow(1, 0..width);
        let up = gate_up.narrow(1, width..2 * width);
        stream.sigmoid(&gate, out)?;
        stream.mul(out, &gate, out)?;
        stream.mul(out, &up, out)
    }
}

impl OutputSlice {
    fn multiply(&self, stream: &Stream, x: &Tensor, out: &Tensor) -> Result<()> {
        let weight = &self.weight;
        if let Some(static_w8a8) = &self.static_w8a8 {
            return static_w8a8.multiply(stream, x, weight, out);
        }
        let Some(scales) = &self.scales else {
            return if weight.is_fractal() {
                stream.matmul_nz(x, weight, out, 0)
            } else {
                stream.matmul(x, weight, out, 0)
            };
        };
        let quantized = stream.temp(Dtype::I8, x.shape())?;
        let x_scales = stream.temp(Dtype::F32, &x.shape()[..1])?;
        stream.dynamic_quant(x, None, &quantized, &x_scales)?;
        stream.int8_matmul(&quantized, Some(&x_scales), weight, scales, None, out)
    }
}

fn load_bias(device: &Ascend, parts: &[Matrix]) -> Result<Option<Tensor>> {
    let values = || parts.iter().flat_map(|part| part.bias.clone().unwrap_or_else(|| vec![0.0; part.rows]));
    let has_bias = parts.iter().any(|part| part.bias.is_some());
    has_bias.then(|| bf16_vector(&device.card, &values().collect::<Vec<_>>())).transpose()
}
