//! Pools blocks of tokens into entries. Tokens of earlier steps come from a paged state.

use super::paged::{Paged, sequences};
use crate::ops::math::{dot, rms_norm, rotate, softmax};
use crate::ops::matrix::Matrix;
use crate::ops::prelude::*;

const ROTATED: usize = 64;

operator!(custom Compressor {
    x: Tensor, wkv: Tensor, wgate: Tensor, state: Tensor, ape: Tensor, norm: Tensor, sin: Tensor, cos: Tensor,
    table: Tensor, totals: Tensor, used: Null, starts: Tensor, rotated: Is<64>, ratio: usize, halves: usize, eps: f64,
    rotary_mode: Is<2>, cache_mode: Is<1>, stride: usize, out: Tensor,
});

impl Operator for Compressor {
    fn check(&self) -> Result {
        let &Self { ratio, halves, .. } = self;
        let [tokens, hidden] = self.x.typed(HALVES)?.sizes()?;
        let [dim] = self.norm.sizes()?;
        let [batch] = self.starts.sizes()?;
        require!(
            matches!((dim, halves, ratio), (512 | 128, 2, 4) | (512, 1, 128)),
            "D, coff and the ratio do not go together"
        );
        require!(
            (1024..=10240).contains(&hidden) && hidden.is_multiple_of(512),
            "{} has an unsupported width",
            self.x
        );
        self.wgate.like(self.wkv.is(self.x.dtype, &[halves * dim, hidden])?)?;
        let [blocks, size, _] = self.state.sizes()?;
        self.state.is(F32, &[blocks, size, 2 * halves * dim])?.at(0).dense()?;
        require!(self.stride == self.state.strides[0], "the stride of {} is not {}", self.state, self.stride);
        self.ape.is(F32, &[ratio, halves * dim]).and(self.norm.typed(&[self.x.dtype]))?;
        let entries = tokens.min(tokens / ratio + batch);
        self.sin.like(self.cos.typed(&[self.x.dtype, F32])?.shaped(&[entries, ROTATED])?)?;
        self.table.is(I32, &[batch, self.table.width()])?;
        self.totals.is(I32, &[batch + 1]).and(self.starts.typed(&[I32]))?;
        self.out.is(self.x.dtype, &[entries, dim])?.dense().map(drop)
    }

    /// The rows after the last entry are undefined.
    fn run(&self) -> Result {
        let x = self.x.floats()?;
        let ape = self.ape.floats()?;
        let width = self.ape.width();
        let project = |weights: &Tensor| Matrix::nd(&weights.swap(0, 1))?.multiply(&x);
        let values = project(&self.wkv)?;
        let scores = project(&self.wgate)?;
        let starts = self.starts.ints()?;
        self.out.poison()?;
        let mut entry = 0;
        for (sequence, tokens) in sequences(&self.totals.ints()?, self.x.dims[0])?.into_iter().enumerate() {
            let state = Paged::new(&self.state, &self.table, sequence)?;
            let start = starts[sequence] as usize;
            let mut fresh = Vec::new();
            for (position, token) in (start..).zip(tokens) {
                let biased =
                    scores[token * width..][..width].iter().zip(&ape[position % self.ratio * width..]);
                let row = values[token * width..][..width]
                    .iter()
                    .copied()
                    .chain(biased.map(|(score, bias)| score + bias));
                fresh.push(row.collect::<Vec<_>>());
                if state.block(position)? != 0 {
                    state.row(position)?.put(&fresh[position - start])?;
                }
                if (position + 1).is_multiple_of(self.ratio) {
                    let row = |at: usize| {
                        at.checked_sub(start)
                            .map_or_else(|| state.row(at)?.floats(), |it| Ok(fresh[it].clone()))
                    };
                    self.pool(position + 1 - self.ratio, row, entry)?;
                    entry += 1;
                }
            }
        }
        Ok(())
    }
}

impl Compressor {
    fn pool(&self, first: usize, row: impl Fn(usize) -> Result<Vec<f32>>, entry: usize) -> Result {
        let dim = self.out.width();
        let width = self.ape.width();
        // Each candidate comes with the start of its half.
        let mut candidates = Vec::new();
        for position in first.saturating_sub((self.halves - 1) * self.ratio)..first + self.ratio {
            candidates.push((row(position)?, if position < first { 0 } else { width - dim }));
        }
        let channel =
            |index: usize| candidates.iter().map(|(row, half)| row[half + index]).collect::<Vec<_>>();
        let mean = |index| {
            let mut weights = channel(width + index);
            softmax(&mut weights);
            dot(&weights, &channel(index))
        };
        let mut pooled: Vec<_> = (0..dim).map(mean).collect();
        rms_norm(&mut pooled, &self.norm.floats()?, self.eps);
        rotate(
            &mut pooled[dim - ROTATED..],
            &self.cos.at(entry).floats()?,
            &self.sin.at(entry).floats()?,
            true,
        );
        self.out.at(entry).put(&pooled)
    }
}
