//! Quantizing activations to int8.

use super::math::quantize;
use super::prelude::*;

operator!(nn DynamicQuant { x: Tensor, smooth: Option<Tensor>, y: Tensor, scale: Tensor });

impl Operator for DynamicQuant {
    fn check(&self) -> Result {
        let Self { x, smooth, y, scale } = self;
        require!(x.typed(HALVES)?.dims.len() >= 2, "{x} must have at least 2 dimensions");
        smooth.as_ref().map(|smooth| smooth.is(x.dtype, &[x.width()])).transpose()?;
        y.is(I8, &x.dims)?.apart_from(x)?;
        scale.is(F32, &x.dims[..x.dims.len() - 1]).map(drop)
    }

    fn run(&self) -> Result {
        let mut values = self.x.floats()?;
        if let Some(smooth) = &self.smooth {
            values
                .iter_mut()
                .zip(smooth.floats()?.iter().cycle())
                .for_each(|(value, smooth)| *value *= smooth);
        }
        self.scale.put(&values.chunks_mut(self.x.width()).map(quantize).collect::<Vec<_>>())?;
        self.y.put(&values)
    }
}

operator!(nn AscendQuantV3 {
    x: Tensor, scale: Tensor, offset: Option<Tensor>, sqrt_mode: Flag<false>, round_mode: String, dst_type: DType,
    axis: i32, y: Tensor,
});

impl Operator for AscendQuantV3 {
    fn check(&self) -> Result {
        let Self { x, scale, offset, y, .. } = self;
        require!(self.round_mode == "round" && self.dst_type == I8, "roundMode must be round, and dstType 2");
        require!(x.axis(self.axis.into())? + 1 == x.dims.len(), "axis must be the last");
        scale.typed(&[x.typed(FLOATS)?.dtype])?;
        require!(
            scale.dims == [1] || scale.dims == [x.width()],
            "{scale} must have a value per channel, or one"
        );
        offset.as_ref().map(|offset| offset.like(scale)).transpose()?;
        y.is(I8, &x.dims)?.apart_from(x).map(drop)
    }

    fn run(&self) -> Result {
        let scales = self.scale.floats()?;
        let offsets = self.offset.as_ref().map_or(Ok(vec![0.0]), Tensor::floats)?;
        let mut values = self.x.floats()?;
        for ((value, scale), offset) in
            values.iter_mut().zip(scales.iter().cycle()).zip(offsets.iter().cycle())
        {
            *value = (*value * scale + offset).round_ties_even();
        }
        self.y.put(&values)
    }
}
