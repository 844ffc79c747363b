//! RMS norms.

use super::math::rms_norm;
use super::prelude::*;

operator!(nn RmsNorm { x: Tensor, gamma: Tensor, eps: f64, y: Tensor, rstd: Tensor });
operator!(nn AddRmsNorm { x1: Tensor, x2: Tensor, gamma: Tensor, eps: f64, y: Tensor, rstd: Tensor, sum: Tensor });

fn check_norm(x: &Tensor, gamma: &Tensor, eps: f64, y: &Tensor, rstd: &Tensor) -> Result {
    let normed = gamma.dims.len();
    require!(normed > 0 && x.dims.ends_with(&gamma.dims), "{gamma} must have the last dimensions of {x}");
    require!(eps >= 0.0, "epsilon is {eps}");
    y.like(x.typed(FLOATS)?)?;
    rstd.is(F32, &[&x.dims[..x.dims.len() - normed], &vec![1; normed]].concat())?
        .apart_from(x)?
        .apart_from(y)?;
    Ok(())
}

fn run_norm(mut values: Vec<f32>, gamma: &Tensor, eps: f64, y: &Tensor, rstd: &Tensor) -> Result {
    let gamma = gamma.floats()?;
    rstd.put(&values.chunks_mut(gamma.len()).map(|row| rms_norm(row, &gamma, eps)).collect::<Vec<_>>())?;
    y.put(&values)
}

impl Operator for RmsNorm {
    fn check(&self) -> Result {
        check_norm(&self.x, self.gamma.typed(&[self.x.dtype, F32])?, self.eps, &self.y, &self.rstd)
    }

    fn run(&self) -> Result {
        run_norm(self.x.floats()?, &self.gamma, self.eps, &self.y, &self.rstd)
    }
}

impl Operator for AddRmsNorm {
    fn check(&self) -> Result {
        self.sum.like(self.x2.like(&self.x1)?)?.apart_from(&self.y)?;
        check_norm(&self.x1, self.gamma.typed(&[self.x1.dtype])?, self.eps, &self.y, &self.rstd)
    }

    fn run(&self) -> Result {
        let sum: Vec<f32> = self.x1.floats()?.iter().zip(self.x2.floats()?).map(|(a, b)| a + b).collect();
        self.sum.put(&sum)?;
        run_norm(self.sum.dtype.round(&sum), &self.gamma, self.eps, &self.y, &self.rstd)
    }
}
