//! Hyper-connections.

use crate::ops::math::{add_scaled, dot, inverse_rms, sigmoid, softmax};
use crate::ops::prelude::*;

const STREAMS: usize = 4;
const MIXES: usize = (2 + STREAMS) * STREAMS;

operator!(custom HcPre {
    x: Tensor, mix: Tensor, scale: Tensor, base: Tensor, streams: Is<4>, rounds: usize, eps: f64, norm_eps: f64,
    y: Tensor, post: Tensor, comb: Tensor,
});

impl Operator for HcPre {
    fn check(&self) -> Result {
        let [tokens, _, hidden] = self.x.dense()?.sizes()?;
        require!(matches!(hidden, 4096 | 7168), "the width of {} must be 4096 or 7168", self.x);
        self.x.is(Bf16, &[tokens, STREAMS, hidden])?;
        self.mix.is(F32, &[MIXES, STREAMS * hidden])?.dense()?;
        self.scale.is(F32, &[3]).and(self.base.is(F32, &[MIXES]))?;
        self.y.is(Bf16, &[tokens, hidden])?.dense()?.apart_from(&self.x)?;
        self.post.is(F32, &[tokens, STREAMS])?.dense()?;
        self.comb.is(F32, &[tokens, STREAMS, STREAMS])?.dense().map(drop)
    }

    fn run(&self) -> Result {
        let mix = self.mix.floats()?;
        let scale = self.scale.floats()?;
        let base = self.base.floats()?;
        let eps = self.eps as f32;
        for token in 0..self.x.dims[0] {
            let x = self.x.at(token).floats()?;
            let inverse = inverse_rms(&x, self.norm_eps);
            let score =
                |(row, weights)| scale[usize::min(row / STREAMS, 2)] * inverse * dot(weights, &x) + base[row];
            let mut scores: Vec<f32> = mix.chunks(x.len()).enumerate().map(score).collect();

            let mut y = vec![0.0; self.y.width()];
            for (stream, &score) in x.chunks(y.len()).zip(&scores) {
                add_scaled(&mut y, sigmoid(score) + eps, stream);
            }
            self.y.at(token).put(&y)?;
            self.post
                .at(token)
                .put(&scores[STREAMS..2 * STREAMS].iter().map(|&it| 2.0 * sigmoid(it)).collect::<Vec<_>>())?;

            let comb = &mut scores[2 * STREAMS..];
            comb.chunks_mut(STREAMS).for_each(softmax);
            comb.iter_mut().for_each(|value| *value += eps);
            for round in 0..self.rounds {
                if round > 0 {
                    normalize(comb, eps, |line, place| line * STREAMS + place);
                }
                normalize(comb, eps, |line, place| place * STREAMS + line);
            }
            self.comb.at(token).put(comb)?;
        }
        Ok(())
    }
}

/// Divides each row or column by its sum.
fn normalize(square: &mut [f32], eps: f32, index: impl Fn(usize, usize) -> usize) {
    for line in 0..STREAMS {
        let sum: f32 = (0..STREAMS).map(|place| square[index(line, place)]).sum();
        (0..STREAMS).for_each(|place| square[index(line, place)] /= sum + eps);
    }
}

operator!(custom HcPost { x: Tensor, residual: Tensor, post: Tensor, comb: Tensor, out: Tensor });

impl Operator for HcPost {
    fn check(&self) -> Result {
        let [batch, tokens, hidden] = self.x.typed(FLOATS)?.dense()?.sizes()?;
        self.residual.is(self.x.dtype, &[batch, tokens, STREAMS, hidden])?.dense()?;
        self.post.typed(FLOATS)?.shaped(&[batch, tokens, STREAMS])?.dense()?;
        self.comb.is(self.post.dtype, &[batch, tokens, STREAMS, STREAMS])?.dense()?;
        self.out.like(&self.residual)?.dense()?.apart_from(&self.residual).map(drop)
    }

    fn run(&self) -> Result {
        let x = self.x.floats()?;
        let residual = self.residual.floats()?;
        let post = self.post.floats()?;
        let comb = self.comb.floats()?;
        let hidden = self.x.width();
        let mut out = vec![0.0; residual.len()];
        for (row, sum) in out.chunks_mut(hidden).enumerate() {
            let token = row / STREAMS;
            let to = row % STREAMS;
            add_scaled(sum, post[row], &x[token * hidden..]);
            for from in token * STREAMS..(token + 1) * STREAMS {
                add_scaled(sum, comb[from * STREAMS + to], &residual[from * hidden..]);
            }
        }
        self.out.put(&out)
    }
}
