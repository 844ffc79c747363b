//! The operators. Each is a struct of its arguments, a check of them, and the plainest code that gives its
//! result. Results are computed in `f32` or better and rounded once.

mod activation;
mod arithmetic;
mod attention;
mod copy;
mod experts;
mod index;
mod math;
mod matmul;
mod matrix;
mod norm;
mod package;
mod quantize;
mod reduce;
mod rotary;
mod routing;

mod prelude {
    pub use crate::aclnn::argument::{Flag, Is, List, MaybeEmpty, Null, Nz, Single};
    pub use crate::aclnn::dtype::*;
    pub use crate::aclnn::executor::Operator;
    pub use crate::aclnn::objects::Scalar;
    pub use crate::aclnn::tensor::Tensor;
    pub use crate::error::Result;
}
