//! Element-wise arithmetic, with broadcasting and type promotion.

use super::prelude::*;

/// Returns the type that two operands are computed in.
fn promoted(a: DType, b: DType) -> DType {
    match (a.is_float(), b.is_float()) {
        _ if a == b || b == Bool => a,
        _ if a == Bool => b,
        (true, false) => a,
        (false, true) => b,
        (true, true) if a.size() == b.size() => F32,
        (false, false) if a.size() == b.size() => I32,
        _ => std::cmp::max_by_key(a, b, |dtype| dtype.size()),
    }
}

/// A scalar changes the type only from integer to floating.
fn promoted_by_scalar(x: &Tensor, scalar: Scalar) -> DType {
    if scalar.dtype.is_float() && !x.dtype.is_float() { F32 } else { x.dtype }
}

fn check_result(out: &Tensor, computed: DType) -> Result {
    require!(out.dtype.is_float() || !computed.is_float(), "{out} cannot hold a result of type {computed:?}");
    require!(out.dtype != Bool || computed == Bool, "{out} cannot hold a result of type {computed:?}");
    Ok(())
}

/// The result is rounded to the type that it was computed in, even if `out` is wider.
fn store(out: &Tensor, computed: DType, values: &[f64]) -> Result {
    let bytes = computed.encode(values, |value| value);
    if computed == out.dtype {
        out.put_bytes(&bytes)
    } else {
        out.put(&computed.decode(&bytes, |value| value))
    }
}

pub fn check_broadcast(operands: &[&Tensor], out: &Tensor) -> Result {
    for operand in operands {
        operand.broadcast(&out.dims)?;
        // Writing over an operand is safe only element for element.
        if (operand.address(), operand.count(), operand.dtype.size())
            != (out.address(), out.count(), out.dtype.size())
        {
            out.apart_from(operand)?;
        }
    }
    let from_operand = |(back, dim)| operands.iter().any(|it| it.dims.iter().nth_back(back) == Some(dim));
    require!(out.dims.iter().rev().enumerate().all(from_operand), "{out} is larger than its operands");
    Ok(())
}

fn check_binary(x: &Tensor, other: &Tensor, out: &Tensor) -> Result {
    check_broadcast(&[x, other], out)?;
    check_result(out, promoted(x.dtype, other.dtype))
}

fn binary(x: &Tensor, other: &Tensor, out: &Tensor, apply: impl Fn(f64, f64) -> f64) -> Result {
    let left = x.broadcast(&out.dims)?.numbers()?;
    let right = other.broadcast(&out.dims)?.numbers()?;
    let values: Vec<f64> = left.iter().zip(right).map(|(&a, b)| apply(a, b)).collect();
    store(out, promoted(x.dtype, other.dtype), &values)
}

pub fn unary(x: &Tensor, out: &Tensor, computed: DType, apply: impl Fn(f64) -> f64) -> Result {
    store(out, computed, &x.dtype.decode(&x.bytes()?, apply))
}

operator!(math Add { x: Tensor, other: Tensor, alpha: Scalar, out: Tensor });

impl Operator for Add {
    fn check(&self) -> Result {
        let integers = !promoted(self.x.dtype, self.other.dtype).is_float();
        require!(!(integers && self.alpha.dtype.is_float()), "alpha must be an integer, as the operands are");
        check_binary(&self.x, &self.other, &self.out)
    }

    fn run(&self) -> Result {
        binary(&self.x, &self.other, &self.out, |a, b| a + self.alpha.value * b)
    }
}

operator!(math Mul { x: Tensor, other: Tensor, out: Tensor });

impl Operator for Mul {
    fn check(&self) -> Result {
        check_binary(&self.x, &self.other, &self.out)
    }

    fn run(&self) -> Result {
        binary(&self.x, &self.other, &self.out, |a, b| a * b)
    }
}

operator!(math Div { x: Tensor, other: Tensor, out: Tensor });

impl Operator for Div {
    fn check(&self) -> Result {
        require!(promoted(self.x.dtype, self.other.dtype).is_float(), "an operand must be floating");
        check_binary(&self.x, &self.other, &self.out)
    }

    fn run(&self) -> Result {
        binary(&self.x, &self.other, &self.out, |a, b| a / b)
    }
}

operator!(math Adds { x: Tensor, other: Scalar, alpha: Scalar, out: Tensor });

impl Operator for Adds {
    fn check(&self) -> Result {
        let computed = promoted_by_scalar(&self.x, self.other);
        require!(
            computed.is_float() || !self.alpha.dtype.is_float(),
            "alpha must be an integer, as the operands are"
        );
        check_result(self.out.shaped(&self.x.dims)?, computed)
    }

    fn run(&self) -> Result {
        let added = self.alpha.value * self.other.value;
        unary(&self.x, &self.out, promoted_by_scalar(&self.x, self.other), |x| x + added)
    }
}

operator!(math Muls { x: Tensor, other: Scalar, out: Tensor });

impl Operator for Muls {
    fn check(&self) -> Result {
        check_result(self.out.like(&self.x)?, promoted_by_scalar(&self.x, self.other))
    }

    fn run(&self) -> Result {
        unary(&self.x, &self.out, self.x.dtype, |x| x * self.other.value)
    }
}
