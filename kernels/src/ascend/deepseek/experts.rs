//! The expert layer. The card sorts rows by expert and keeps the counts to itself, so every buffer has room
//! for all routes, and only the first rows of each are written.

use half::bf16;

use super::lists::List;
use super::routing::{Router, Routes};
use super::{Pass, floats};
use crate::ascend::cann::{Dtype, Integer, Reduce, Scalar, Stream, Tensor};
use crate::ascend::weights::{Weights, weight_type};
use crate::ascend::{Ascend, Linear};
use crate::deepseek::{ExpertWeights, MixtureWeights, Shape};
use crate::{Matrix, Precision, Result};

/// How the sorting operator treats the rows, and what it and the products mean by a group's number.
const QUANTIZED: i64 = 1;
const AS_THEY_ARE: i64 = -1;
const COUNTS: i64 = 1;
/// All groups' results go into one tensor.
const ONE_RESULT: i64 = 2;

pub struct Mixture {
    router: Router,
    gate_up: Stack,
    down: Stack,
    /// `[experts + 1]` in `f32`: 1 for each of this rank's. Padding rows go to the last, which nobody has.
    is_own: Tensor,
    shared_gate_up: Linear,
    shared_down: Linear,
}

/// The rows that a rank's experts serve.
pub struct Served {
    pub rows: Tensor,
    pub tokens: Tensor,
    /// `[rows, 1]`.
    pub is_padding: Option<Tensor>,
}

impl Mixture {
    pub(super) fn load(device: &Ascend, shape: &Shape, weights: &MixtureWeights) -> Result<Self> {
        let gate_up = |expert: &ExpertWeights| vec![expert.gate.clone(), expert.up.clone()];
        let down = |expert: &ExpertWeights| vec![expert.down.clone()];
        let stack = |parts: &dyn Fn(&ExpertWeights) -> Vec<Matrix>| {
            Stack::load(
                device,
                &weights.routed.iter().map(parts).collect::<Vec<_>>(),
                weights.routed_precision,
            )
        };
        let own = shape.expert_share.of(shape.experts);
        let is_own: Vec<_> = (0..=shape.experts).map(|expert| f32::from(own.contains(&expert))).collect();
        Ok(Self {
            router: Router::load(device, shape, weights)?,
            gate_up: stack(&gate_up)?,
            down: stack(&down)?,
            is_own: floats(device, &[is_own.len()], &is_own)?,
            shared_gate_up: Linear::load(device, &gate_up(&weights.shared), weights.shared_precision)?,
            shared_down: Linear::load(device, &down(&weights.shared), weights.shared_precision)?,
        })
    }

    pub(super) fn run(&self, pass: Pass, input: &Tensor, out: &Tensor) -> Result<()> {
        let (stream, rows) = (pass.stream, input.shape()[0]);
        if let Some(lanes) = &pass.work.lanes {
            lanes.exchange(pass, input, out, |served, sums| self.sum_own(pass, served, sums))?;
        } else if rows > 0 {
            self.sum_own(
                pass,
                &Served { rows: input.clone(), tokens: pass.list(List::Tokens), is_padding: None },
                out,
            )?;
            pass.device.peers().map_or(Ok(()), |peers| peers.all_reduce(stream, out, Reduce::Sum))?;
        }
        if rows == 0 {
            return Ok(());
        }
        let (both, shared) =
            (stream.temp(Dtype::Bf16, &[rows, 2 * pass.shape.expert_width])?, stream.temp_like(out)?);
        self.shared_gate_up.apply(pass.device, input, &both)?;
        self.shared_down.apply(pass.device, &clamped_swiglu(pass, &both, None)?, &shared)?;
        stream.add(out, &shared, Scalar(1.0), out)
    }

    /// Weighs and adds what this rank's experts make of each row.
    fn sum_own(&self, pass: Pass, served: &Served, out: &Tensor) -> Result<()> {
        let (stream, shape) = (pass.stream, pass.shape);
        let Routes { experts, weights } = self.router.route(pass, &served.rows, &served.tokens)?;
        if let Some(is_padding) = &served.is_padding {
            stream.masked_fill(&experts, is_padding, Integer(shape.experts as i32))?;
        }
        let (routes, own) = (experts.elements(), shape.expert_share.of(shape.experts));
        let (places, counts) = (stream.temp(Dtype::I32, &[routes])?, stream.temp(Dtype::I64, &[own.len()])?);
        let outputs = stream.temp(Dtype::Bf16, &[routes, shape.hidden])?;
        let (dtype, scales) = (self.gate_up.weights.dtype(), stream.temp(Dtype::F32, &[routes])?);
        let sorted = stream.temp(dtype, outputs.shape())?;
        let mode = if dtype == Dtype::I8 { QUANTIZED } else { AS_THEY_ARE };
        let all = (shape.experts + usize::from(served.is_padding.is_some())) as i64;
        #[rustfmt::skip]
        stream.sort_by_expert(
            &served.rows, &experts, None, None, routes as i64, 0, all, 0, COUNTS, true, mode,
            &[own.start as i64, own.end as i64], 0, &sorted, &places, &counts, &scales,
        )?;

        // A route to another rank has the place -1. It is pointed at the first row, with a weight of zero.
        if own.len() < shape.experts {
            let is_own = stream.temp(Dtype::F32, &[routes])?;
            stream.index_select(&self.is_own, 0, &experts.reshape(&[routes]), &is_own)?;
            stream.mul(&weights, &is_own.reshape(weights.shape()), &weights)?;
            stream.relu(&places, &places)?;
            stream.zero(&outputs.select(0, 0))?;
        }
        let both = stream.temp(Dtype::Bf16, &[routes, 2 * shape.expert_width])?;
        self.gate_up.multiply(stream, &sorted, &scales, &counts, &both)?;
        let mut inner = clamped_swiglu(pass, &both, Some(&counts))?;
        if dtype == Dtype::I8 {
            let quantized = stream.temp(Dtype::I8, inner.shape())?;
            stream.dynamic_quant(&inner, None, &quantized, &scales)?;
            inner = quantized;
        }
        self.down.multiply(stream, &inner, &scales, &counts, &outputs)?;
        stream.sum_routes(
            &outputs,
            &places,
            Some(&stream.converted(&weights, Dtype::Bf16)?),
            false,
            None,
            out,
        )
    }
}

/// The first half of each row gates the second. With `counts`, only that many rows are worked out.
fn clamped_swiglu(pass: Pass, both: &Tensor, counts: Option<&Tensor>) -> Result<Tensor> {
    let out = pass.stream.temp(Dtype::Bf16, &[both.shape()[0], pass.shape.expert_width])?;
    let limit = pass.shape.swiglu_limit.min(f32::MAX).into();
    pass.stream.clamped_swiglu(both, counts, -1, 1.0, limit, 0.0, false, &out).map(|()| out)
}

/// One matrix of each of this rank's experts.
struct Stack {
    /// `[experts, inputs, outputs]`.
    weights: Tensor,
    /// `[experts, outputs]` for int8 weights. A BF16 result takes only BF16 scales.
    scales: Option<Tensor>,
}

impl Stack {
    fn load(device: &Ascend, experts: &[Vec<Matrix>], precision: Precision) -> Result<Self> {
        let (dtype, outputs) = (weight_type(precision)?, experts[0].iter().map(|part| part.rows).sum());
        let stacks: Vec<_> = experts.iter().map(Vec::as_slice).collect();
        let Weights { tensor, scales, .. } = Weights::load(device, &stacks, 0..outputs, dtype)?;
        let scales: Vec<_> = scales.into_iter().map(bf16::from_f32).collect();
        let scales = (dtype == Dtype::I8)
            .then(|| Tensor::from_host(&device.card, Dtype::Bf16, &[experts.len(), outputs], &scales));
        Ok(Self { weights: tensor, scales: scales.transpose()? })
    }

    /// Expert `i` takes the next `counts[i]` rows of `x`. Only int8 rows have `row_scales`.
    #[rustfmt::skip]
    fn multiply(&self, stream: &Stream, x: &Tensor, row_scales: &Tensor, counts: &Tensor, out: &Tensor) -> Result<()> {
        let both = self.scales.as_ref().map(|scales| [scales, row_scales]);
        let (scales, row_scales) = both.as_ref().map(|both| both.split_at(1)).unzip();
        let (weights, none) = (&[&self.weights], None);
        if self.weights.is_fractal() {
            stream.grouped_matmul_nz(
                &[x], weights, none, scales, none, none, none, row_scales, counts, none, none, none,
                ONE_RESULT, 0, COUNTS, 0, None, 0, &[out], none, none,
            )
        } else {
            stream.grouped_matmul(
                &[x], weights, none, scales, none, none, none, row_scales, counts, none, none, none,
                ONE_RESULT, 0, COUNTS, 0, None, &[out], none, none,
            )
        }
    }
}
