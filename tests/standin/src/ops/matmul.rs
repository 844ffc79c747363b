//! Matrix products, in floating point and int8.

use super::matrix::Matrix;
use super::prelude::*;

operator!(nn Matmul { x: Tensor, mat2: Tensor, out: Tensor, cube_math_type: i8 });
operator!(nn BatchMatMul { x: Tensor, mat2: Tensor, out: Tensor, cube_math_type: i8 });
operator!(nn MatmulWeightNz { x: Tensor, mat2: Nz, out: Tensor, cube_math_type: i8 });

fn check_product(x: &Tensor, right: &Matrix, out: &Tensor, cube_math_type: i8) -> Result {
    let rank = x.dims.len();
    let mat2 = &right.view;
    require!((2..=6).contains(&rank) && x.width() == right.depth, "{x} cannot be multiplied by {mat2}");
    mat2.typed(&[x.typed(FLOATS)?.dtype])?;
    // Type 1 lowers only f32, to a precision that is not modelled.
    let keeps_precision = cube_math_type == 0 || (cube_math_type == 1 && x.dtype != F32);
    require!(keeps_precision, "cubeMathType {cube_math_type} does not keep the precision of {x}");
    right_for_each_batch(x, right)?;
    out.typed(FLOATS)?.shaped(&x.dims_with_width(right.columns))?.apart_from(x)?.apart_from(mat2)?;
    Ok(())
}

/// Returns the right-hand side with the batch dimensions of the left, unless it has none.
fn right_for_each_batch(x: &Tensor, right: &Matrix) -> Result<Matrix> {
    if right.view.dims.len() == 2 {
        return Ok(right.clone());
    }
    Matrix::nd(&right.view.broadcast(&[&x.dims[..x.dims.len() - 2], &[right.depth, right.columns]].concat())?)
}

fn run_product(x: &Tensor, right: &Matrix, out: &Tensor) -> Result {
    if right.view.dims.len() == 2 {
        return out.put(&right.multiply(&x.floats()?)?);
    }
    let right = right_for_each_batch(x, right)?;
    (0..x.dims[0]).try_for_each(|batch| run_product(&x.at(batch), &right.at(batch), &out.at(batch)))
}

impl Operator for Matmul {
    fn check(&self) -> Result {
        check_product(&self.x, &Matrix::nd(&self.mat2)?, &self.out, self.cube_math_type)
    }

    fn run(&self) -> Result {
        run_product(&self.x, &Matrix::nd(&self.mat2)?, &self.out)
    }
}

impl Operator for BatchMatMul {
    fn check(&self) -> Result {
        self.x.sizes::<3>().and(self.mat2.sizes::<3>())?;
        check_product(&self.x, &Matrix::nd(&self.mat2)?, &self.out, self.cube_math_type)
    }

    fn run(&self) -> Result {
        run_product(&self.x, &Matrix::nd(&self.mat2)?, &self.out)
    }
}

impl Operator for MatmulWeightNz {
    fn check(&self) -> Result {
        self.x.typed(HALVES)?.sizes::<2>().and(self.mat2.0.sizes::<2>())?;
        check_product(&self.x, &Matrix::nz(&self.mat2)?, &self.out, self.cube_math_type)
    }

    fn run(&self) -> Result {
        run_product(&self.x, &Matrix::nz(&self.mat2)?, &self.out)
    }
}

/// Computes `(x1 @ x2 + bias) * x2Scale * x1Scale`. A floating bias is added last instead.
macro_rules! quant_matmul {
    ($name:ident, $weight:ty, $matrix:path) => {
        operator!(nn $name {
            x1: Tensor, x2: $weight, x1_scale: Option<Tensor>, x2_scale: Tensor, y_scale: Null, x1_offset: Null,
            x2_offset: Null, y_offset: Null, bias: Option<Tensor>, transpose_x1: Flag<false>,
            transpose_x2: Flag<false>, group_size: Is<0>, out: Tensor,
        });

        impl $name {
            fn product(&self) -> Result<Int8Product<'_>> {
                let Self { x1, x1_scale, x2_scale, bias, out, .. } = self;
                let x1_scale = x1_scale.as_ref();
                let bias = bias.as_ref();
                Ok(Int8Product { x1, x2: $matrix(&self.x2)?, x1_scale, x2_scale, bias, out })
            }
        }

        impl Operator for $name {
            fn check(&self) -> Result {
                self.product()?.check()
            }

            fn run(&self) -> Result {
                self.product()?.run()
            }
        }
    };
}

quant_matmul!(QuantMatmulV5, Tensor, Matrix::nd);
quant_matmul!(QuantMatmulWeightNz, Nz, Matrix::nz);

pub struct Int8Product<'a> {
    pub x1: &'a Tensor,
    pub x2: Matrix,
    pub x1_scale: Option<&'a Tensor>,
    pub x2_scale: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub out: &'a Tensor,
}

impl Int8Product<'_> {
    fn check(&self) -> Result {
        let Self { x1, x2, x1_scale, x2_scale, bias, out } = self;
        let [rows, depth] = x1.typed(&[I8])?.dense()?.sizes()?;
        x2.view.is(I8, &[depth, x2.columns])?;
        require!(x2.is_plain(), "{} must be contiguous or a transpose", x2.view);
        let unlimited = x2.is_nz() && x1_scale.is_some();
        require!(unlimited || depth.max(x2.stored_shape().1) <= 65535, "a last dimension is over 65535");
        x1_scale.map(|scale| scale.is(F32, &[rows])?.dense()).transpose()?;
        require!(
            x2_scale.dims == [1] || x2_scale.dims == [x2.columns],
            "{x2_scale} needs a value per column"
        );
        out.typed(HALVES)?.shaped(&[rows, x2.columns])?.apart_from(x1)?;
        if out.dtype == F16 {
            require!(x1_scale.is_some(), "an F16 result needs x1Scale");
        }
        x2_scale.typed(if out.dtype == F16 { &[F32] } else { &[F32, Bf16] })?.dense()?;
        bias.map(|bias| bias.typed(&[I32, F32, out.dtype])?.shaped(&[x2.columns])).transpose()?;
        Ok(())
    }

    pub fn run(&self) -> Result {
        let columns = self.x2.columns;
        let column_scales = self.x2_scale.broadcast(&[columns])?.floats()?;
        let row_scales = self.x1_scale.map_or(Ok(vec![1.0; self.x1.dims[0]]), Tensor::floats)?;
        let bias = |float: bool| match self.bias {
            Some(bias) if bias.dtype.is_float() == float => bias.numbers(),
            _ => Ok(vec![0.0; columns]),
        };
        let before = bias(false)?;
        let after = bias(true)?;
        let sums = self.x2.multiply_int8(self.x1)?;
        let mut results = Vec::with_capacity(sums.len());
        for (sums, row_scale) in sums.chunks(columns).zip(row_scales) {
            let sum = |n: usize| (f64::from(sums[n]) + before[n]) as f32;
            results.extend((0..columns).map(|n| sum(n) * column_scales[n] * row_scale + after[n] as f32));
        }
        self.out.put(&results)
    }
}
