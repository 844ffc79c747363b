//! The constraints that operators put on their tensors. Each returns the tensor, so that they chain.

use super::dtype::DType;
use super::tensor::Tensor;
use crate::error::Result;

impl Tensor {
    pub fn typed(&self, allowed: &[DType]) -> Result<&Self> {
        require!(allowed.contains(&self.dtype), "{self} must be of a type in {allowed:?}");
        Ok(self)
    }

    pub fn shaped(&self, dims: &[usize]) -> Result<&Self> {
        require!(self.dims == dims, "{self} must have the shape {dims:?}");
        Ok(self)
    }

    pub fn is(&self, dtype: DType, dims: &[usize]) -> Result<&Self> {
        self.typed(&[dtype])?.shaped(dims)
    }

    pub fn like(&self, other: &Self) -> Result<&Self> {
        self.is(other.dtype, &other.dims)
    }

    pub fn dense(&self) -> Result<&Self> {
        require!(self.is_dense(), "{self} must be contiguous");
        Ok(self)
    }

    /// Refuses an overlap, for a kernel that reads its input while it writes.
    pub fn apart_from(&self, input: &Self) -> Result<&Self> {
        let end = |tensor: &Self| tensor.address() + tensor.extent() * tensor.dtype.size();
        let overlap = self.address() < end(input) && input.address() < end(self);
        // Strided views may interleave without sharing an element.
        require!(!(overlap && self.is_dense() && input.is_dense()), "{self} overlaps {input}");
        Ok(self)
    }

    /// Returns the dims of a tensor that must have `N`.
    pub fn sizes<const N: usize>(&self) -> Result<[usize; N]> {
        self.dims[..].try_into().map_err(|_| failure!(NN_INVALID, "{self} must have {N} dimensions"))
    }

    /// Resolves an axis that may count from the end.
    pub fn axis(&self, dim: i64) -> Result<usize> {
        let rank = self.dims.len() as i64;
        require!((-rank..rank).contains(&dim), "{self} has no dimension {dim}");
        Ok(dim.rem_euclid(rank) as usize)
    }

    /// Returns the dims with one replaced.
    pub fn dims_with(&self, axis: usize, dim: usize) -> Vec<usize> {
        let mut dims = self.dims.clone();
        dims[axis] = dim;
        dims
    }
}
