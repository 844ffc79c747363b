//! Rotary position embeddings.

use super::math::rotate;
use super::prelude::*;

pub fn rotated(x: &Tensor, cos: &Tensor, sin: &Tensor, interleaved: bool) -> Result<Vec<f32>> {
    let cos = cos.broadcast(&x.dims)?.floats()?;
    let sin = sin.broadcast(&x.dims)?.floats()?;
    let mut values = x.floats()?;
    let width = x.width();
    for ((row, cos), sin) in values.chunks_mut(width).zip(cos.chunks(width)).zip(sin.chunks(width)) {
        rotate(row, cos, sin, interleaved);
    }
    Ok(values)
}

operator!(transformer ApplyRotaryPosEmb { query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: Is<1> });

/// One token's heads must fit in a core's 192 KB, at 2560 bytes each.
const MOST_HEADS: usize = 76;

impl Operator for ApplyRotaryPosEmb {
    fn check(&self) -> Result {
        let Self { query, key, cos, sin, .. } = self;
        let [batch, tokens, heads, _] = query.sizes()?;
        let [_, _, kv_heads, _] = key.sizes()?;
        query.typed(FLOATS)?.shaped(&[batch, tokens, heads, 128])?;
        key.is(query.dtype, &[batch, tokens, kv_heads, 128])?.apart_from(query)?;
        require!(heads + kv_heads <= MOST_HEADS, "{query} and {key} have more than {MOST_HEADS} heads");
        sin.like(cos.is(query.dtype, &[batch, tokens, 1, 128])?).map(drop)
    }

    fn run(&self) -> Result {
        [&self.query, &self.key].iter().try_for_each(|x| x.put(&rotated(x, &self.cos, &self.sin, false)?))
    }
}

operator!(transformer RotaryPositionEmbedding { x: Tensor, cos: Tensor, sin: Tensor, mode: i64, out: Tensor });

impl Operator for RotaryPositionEmbedding {
    fn check(&self) -> Result {
        let Self { x, cos, sin, mode, out } = self;
        let [batch, tokens, heads, width] = x.typed(FLOATS)?.sizes()?;
        require!(matches!(mode, 0 | 1), "there is no mode {mode}");
        require!(width % 2 == 0 && width < 896, "the last dimension of {x} must be even and under 896");
        require!(batch * heads < 1000, "{x} must have fewer than 1000 heads");
        sin.like(cos.is(x.dtype, &[1, tokens, 1, width])?)?;
        out.like(x)?.dense().map(drop)
    }

    fn run(&self) -> Result {
        self.out.put(&rotated(&self.x, &self.cos, &self.sin, self.mode == 1)?)
    }
}
