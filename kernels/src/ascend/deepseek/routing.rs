//! Which experts a token goes to, and what each counts for. It is all in `f32`, since a rounded score would
//! often swap two experts.

use super::{Pass, float_matrix, floats};
use crate::Result;
use crate::ascend::Ascend;
use crate::ascend::cann::{Dtype, Scalar, Tensor};
use crate::deepseek::{MixtureWeights, Routing, Shape};

/// Above this, softplus is the identity in `f32`.
const SOFTPLUS_THRESHOLD: f32 = 20.0;
/// Keeps a sum of scores that are all zero from being divided by.
const EPSILON: f32 = 1e-20;
const ROOT_OF_SOFTPLUS: i64 = 2;

enum Choice {
    ByToken(Tensor),
    ByScore(Tensor),
}

pub struct Router {
    weights: Tensor,
    choice: Choice,
}

/// Each `[rows, experts_per_token]`.
pub struct Routes {
    pub experts: Tensor,
    pub weights: Tensor,
}

impl Router {
    pub fn load(device: &Ascend, shape: &Shape, weights: &MixtureWeights) -> Result<Self> {
        let count = shape.experts_per_token;
        let choice = match &weights.routing {
            Routing::ByToken(table) => Choice::ByToken(Tensor::from_host(
                &device.card,
                Dtype::I32,
                &[table.len() / count, count],
                table,
            )?),
            Routing::ByScore(bias) => Choice::ByScore(floats(device, &[bias.len()], bias)?),
        };
        Ok(Self { weights: float_matrix(device, &weights.router)?, choice })
    }

    pub fn route(&self, pass: Pass, input: &Tensor, tokens: &Tensor) -> Result<Routes> {
        let (stream, rows) = (pass.stream, input.shape()[0]);
        let shape = [rows, pass.shape.experts_per_token];
        let routes =
            Routes { experts: stream.temp(Dtype::I32, &shape)?, weights: stream.temp(Dtype::F32, &shape)? };
        let logits = stream.temp(Dtype::F32, &[rows, pass.shape.experts])?;
        stream.matmul(&stream.converted(input, Dtype::F32)?, &self.weights.transpose(), &logits, 0)?;
        if pass.work.is_fused {
            self.choose_fused(pass, &logits, tokens, &routes)
        } else {
            self.choose(pass, &logits, tokens, &routes)
        }
        .map(|()| routes)
    }

    #[rustfmt::skip]
    fn choose_fused(&self, pass: Pass, logits: &Tensor, tokens: &Tensor, routes: &Routes) -> Result<()> {
        let (bias, tokens, table) = match &self.choice {
            Choice::ByToken(table) => (None, Some(tokens), Some(table)),
            Choice::ByScore(bias) => (Some(bias), None, None),
        };
        pass.stream.route(
            logits, bias, tokens, table, pass.shape.experts_per_token as i64, 1, 1, 1, 0, ROOT_OF_SOFTPLUS, false,
            pass.shape.routing_scale.into(), EPSILON.into(), &routes.weights, &routes.experts,
            &pass.stream.temp_like(logits)?,
        )
    }

    fn choose(
        &self,
        pass: Pass,
        logits: &Tensor,
        tokens: &Tensor,
        Routes { experts, weights }: &Routes,
    ) -> Result<()> {
        let (stream, scores) = (pass.stream, pass.stream.temp_like(logits)?);
        stream.softplus(logits, Scalar(1.0), Scalar(SOFTPLUS_THRESHOLD), &scores)?;
        stream.sqrt(&scores, &scores)?;
        match &self.choice {
            Choice::ByToken(table) => stream.embedding(table, tokens, experts)?,
            Choice::ByScore(bias) => {
                let (biased, best) = (logits, stream.temp(Dtype::I64, experts.shape())?);
                stream.add(&scores, bias, Scalar(1.0), biased)?;
                stream.top_k(biased, pass.shape.experts_per_token as i64, 1, true, true, weights, &best)?;
                stream.cast(&best, Dtype::I32, experts)?;
            }
        }
        let totals = stream.temp(Dtype::F32, &[logits.shape()[0], 1])?;
        stream.gather(&scores, 1, experts, weights)?;
        stream.sum(weights, &[1], true, Dtype::F32, &totals)?;
        stream.adds(&totals, Scalar(EPSILON), Scalar(1.0), &totals)?;
        stream.div(weights, &totals, weights)?;
        stream.muls(weights, Scalar(pass.shape.routing_scale), weights)
    }
}
