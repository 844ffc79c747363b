//! Choosing experts, sorting rows by expert, and summing the experts' results.

use super::math::{add_scaled, quantize, sigmoid, softmax, top_k};
use super::prelude::*;

/// The choice of experts without expert groups, as the custom package's gate makes it.
pub struct Gate<'a> {
    pub x: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub k: usize,
    /// The scoring function: 0 is softmax, 1 sigmoid, 2 the square root of softplus.
    pub norm_type: usize,
    pub routed_scale: f64,
    pub eps: f64,
    pub y: &'a Tensor,
    pub experts: &'a Tensor,
    pub scores: &'a Tensor,
    pub scores_wanted: bool,
}

impl Gate<'_> {
    pub fn check(&self) -> Result {
        let Self { x, k, .. } = *self;
        let [tokens, experts] = x.typed(FLOATS)?.sizes()?;
        require!(
            (3..=2048).contains(&experts) && k <= experts,
            "{x} needs 3 to 2048 experts, and at least {k}"
        );
        self.bias.map(|bias| bias.is(x.dtype, &[experts])).transpose()?;
        self.y.is(x.dtype, &[tokens, k])?.dense()?;
        self.experts.is(I32, &[tokens, k])?.dense()?;
        self.scores.is(F32, &x.dims)?.dense().map(drop)
    }

    /// `fixed` has each token's experts, if the scores do not choose them.
    pub fn run(&self, fixed: Option<Vec<Vec<usize>>>) -> Result {
        let mut scores = self.x.floats()?;
        let width = self.x.width();
        let bias = self.bias.map_or(Ok(vec![0.0; width]), Tensor::floats)?;
        let mut weights = Vec::new();
        let mut experts = Vec::new();
        for (token, row) in scores.chunks_mut(width).enumerate() {
            match self.norm_type {
                0 => softmax(row),
                1 => row.iter_mut().for_each(|x| *x = sigmoid(*x)),
                _ => row.iter_mut().for_each(|x| *x = (x.max(0.0) + (-x.abs()).exp().ln_1p()).sqrt()),
            }
            let biased: Vec<f32> = row.iter().zip(&bias).map(|(score, bias)| score + bias).collect();
            let chosen = fixed.as_ref().map_or_else(|| top_k(&biased, self.k), |fixed| fixed[token].clone());
            let total = chosen.iter().map(|&expert| row[expert]).sum::<f32>() + self.eps as f32;
            let total = if self.norm_type == 0 { 1.0 } else { total };
            weights.extend(chosen.iter().map(|&expert| row[expert] / total * self.routed_scale as f32));
            experts.extend(chosen.iter().map(|&expert| expert as u32));
        }
        self.y.put(&weights)?;
        self.experts.put(&experts)?;
        if self.scores_wanted { self.scores.put(&scores) } else { self.scores.poison() }
    }
}

operator!(transformer MoeInitRoutingV3 {
    x: Tensor, experts: Tensor, scale: Option<Tensor>, offset: Null, active_num: usize, capacity: i64,
    expert_num: usize, drop_pad_mode: Is<0>, tokens_num_type: Is<1>, tokens_num_flag: Flag<true>, quant_mode: i64,
    expert_range: Vec<i64>, row_idx_type: Is<0>, expanded: Tensor, row_indices: Tensor, counts: Tensor,
    expanded_scale: Tensor,
});

impl Operator for MoeInitRoutingV3 {
    fn check(&self) -> Result {
        let Self { x, experts, expert_num, expert_range, .. } = self;
        let [tokens, width] = x.dense()?.sizes()?;
        let [_, k] = experts.dense()?.sizes()?;
        experts.is(I32, &[tokens, k])?;
        require!(self.active_num == tokens * k, "activeNum must be {}", tokens * k);
        require!(*expert_num <= 10240, "there are more than 10240 experts");
        let valid = matches!(expert_range[..], [first, end] if 0 <= first && first < end && end <= *expert_num as i64);
        require!(valid, "{expert_range:?} is not a range of the {expert_num} experts");
        let dtype = match (self.quant_mode, &self.scale) {
            (1, None) => x.typed(FLOATS).map(|_| I8)?,
            (-1, scale) => {
                scale.as_ref().map(|scale| scale.is(F32, &[tokens])).transpose()?;
                x.typed(&[F32, F16, Bf16, I8])?.dtype
            }
            _ => return Err(failure!(NN_INVALID, "quantMode must be -1, or 1 without a scale")),
        };
        self.expanded.is(dtype, &[tokens * k, width])?.dense()?.apart_from(x)?;
        self.row_indices.is(I32, &[tokens * k])?;
        self.counts.is(I64, &[(expert_range[1] - expert_range[0]) as usize])?;
        self.expanded_scale.is(F32, &[tokens * k]).map(drop)
    }

    /// Rows beyond those of the experts in range are undefined.
    fn run(&self) -> Result {
        let experts = self.experts.ints()?;
        let range = self.expert_range[0]..self.expert_range[1];
        let stray = experts.iter().find(|&&expert| !(0..self.expert_num as i64).contains(&expert));
        ensure!(stray.is_none(), CORE_EXCEPTION, "there is no expert {}", stray.unwrap_or(&0));
        let mut order: Vec<usize> =
            (0..experts.len()).filter(|&pick| range.contains(&experts[pick])).collect();
        order.sort_by_key(|&pick| experts[pick]);

        self.expanded.poison().and(self.expanded_scale.poison())?;
        let mut rows = vec![-1; experts.len()];
        let mut counts = vec![0; self.counts.count()];
        for (row, pick) in order.into_iter().enumerate() {
            let token = pick / self.experts.width();
            rows[pick] = row as i32;
            counts[(experts[pick] - range.start) as usize] += 1;
            let mut values = self.x.at(token).floats()?;
            match &self.scale {
                _ if self.quant_mode == 1 => self.expanded_scale.at(row).put(&[quantize(&mut values)])?,
                Some(scale) if self.x.dtype != I8 => {
                    self.expanded_scale.at(row).put(&scale.at(token).floats()?)?
                }
                _ => (),
            }
            self.expanded.at(row).put(&values)?;
        }
        self.row_indices.put(&rows)?;
        self.counts.put(&counts)
    }
}

/// `out[t]` is the sum over `j` of `weights[t, j] * rows[index(t, j)]`.
fn combine(
    rows: &Tensor,
    weights: Option<&Tensor>,
    out: &Tensor,
    k: usize,
    index: impl Fn(usize, usize) -> i64,
) -> Result {
    let weights = weights.map_or(Ok(vec![1.0; out.dims[0] * k]), Tensor::floats)?;
    let mut sums = vec![0.0; out.count()];
    for (token, sum) in sums.chunks_mut(out.width()).enumerate() {
        for pick in 0..k {
            add_scaled(sum, weights[token * k + pick], &rows.lookup(index(token, pick))?.floats()?);
        }
    }
    out.put(&sums)
}

/// Returns how many rows each token sums.
fn check_combine(rows: &Tensor, indices: &Tensor, weights: Option<&Tensor>, out: &Tensor) -> Result<usize> {
    let [_, width] = rows.typed(FLOATS)?.dense()?.sizes()?;
    let [tokens, _] = out.sizes()?;
    let k = weights.map_or(1, Tensor::width);
    weights.map(|weights| weights.typed(FLOATS)?.shaped(&[tokens, k])).transpose()?;
    indices.is(I32, &[tokens * k])?;
    out.is(rows.dtype, &[tokens, width])?.dense()?.apart_from(rows)?;
    Ok(k)
}

operator!(transformer MoeTokenUnpermute {
    tokens: Tensor, sorted_indices: Tensor, probs: Option<Tensor>, padded_mode: Flag<false>, restore_shape: Null,
    out: Tensor,
});

impl Operator for MoeTokenUnpermute {
    fn check(&self) -> Result {
        let k = check_combine(&self.tokens, &self.sorted_indices, self.probs.as_ref(), &self.out)?;
        require!(k <= 512, "a token has more than 512 experts");
        Ok(())
    }

    fn run(&self) -> Result {
        let indices = self.sorted_indices.ints()?;
        let k = indices.len() / self.out.dims[0];
        combine(&self.tokens, self.probs.as_ref(), &self.out, k, |token, pick| indices[token * k + pick])
    }
}
