//! A strided view of device memory, and reading and writing through it.

use std::fmt;

use super::dtype::DType;
use crate::error::Result;
use crate::runtime::memory::Span;

pub const ND: i32 = 2;
pub const FRACTAL_NZ: i32 = 29;

#[derive(Clone)]
pub struct Tensor {
    /// The name of the argument that the tensor was passed as.
    pub name: &'static str,
    pub dtype: DType,
    pub dims: Vec<usize>,
    /// The strides count elements, as `offset` does.
    pub strides: Vec<usize>,
    pub offset: usize,
    pub format: i32,
    pub storage: Vec<usize>,
    pub data: usize,
}

impl fmt::Display for Tensor {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} ({:?} {:?}, strides {:?})", self.name, self.dtype, self.dims, self.strides)
    }
}

pub fn dense_strides(dims: &[usize]) -> Vec<usize> {
    (1..=dims.len()).map(|axis| dims[axis..].iter().product()).collect()
}

impl Tensor {
    pub fn count(&self) -> usize {
        self.dims.iter().product()
    }

    pub fn width(&self) -> usize {
        self.dims.last().copied().unwrap_or(1)
    }

    /// Returns the dims with the last one replaced.
    pub fn dims_with_width(&self, width: usize) -> Vec<usize> {
        [&self.dims[..self.dims.len().saturating_sub(1)], &[width]].concat()
    }

    pub fn address(&self) -> usize {
        self.data + self.offset * self.dtype.size()
    }

    /// Counts the elements from the first to the last, gaps included.
    pub fn extent(&self) -> usize {
        let reach = self.dims.iter().zip(&self.strides).map(|(dim, stride)| dim.saturating_sub(1) * stride);
        if self.count() == 0 { 0 } else { reach.sum::<usize>() + 1 }
    }

    pub fn is_dense(&self) -> bool {
        self.dense_tail().0 == 0
    }

    /// Keeps `len` indices of one axis, from `start`.
    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Self {
        assert!(start + len <= self.dims[axis], "{self} has no index {} on axis {axis}", start + len);
        let mut view = self.clone();
        view.offset += start * self.strides[axis];
        view.dims[axis] = len;
        view
    }

    /// Takes one index of the first axis, without that axis.
    pub fn at(&self, index: usize) -> Self {
        let mut view = self.narrow(0, index, 1);
        view.dims.remove(0);
        view.strides.remove(0);
        view
    }

    /// Does what `at` does, for an index from device memory, where a bad one is a kernel fault.
    pub fn lookup(&self, index: i64) -> Result<Self> {
        Ok(self.at(self.index_on(0, index)?))
    }

    pub fn index_on(&self, axis: usize, index: i64) -> Result<usize> {
        let valid = usize::try_from(index).ok().filter(|&index| index < self.dims[axis]);
        valid.ok_or_else(|| failure!(CORE_EXCEPTION, "index {index} is outside axis {axis} of {self}"))
    }

    pub fn swap(&self, first: usize, second: usize) -> Self {
        let mut view = self.clone();
        view.dims.swap(first, second);
        view.strides.swap(first, second);
        view
    }

    /// Swaps an axis with the last, so that rows run along it.
    pub fn along(&self, axis: usize) -> Self {
        self.swap(axis, self.dims.len() - 1)
    }

    pub fn broadcast(&self, dims: &[usize]) -> Result<Self> {
        let own = self.dims.iter().rev().zip(self.strides.iter().rev());
        let fits = own.clone().zip(dims.iter().rev()).all(|((&own, _), &dim)| own == dim || own == 1);
        require!(fits && self.dims.len() <= dims.len(), "{self} does not broadcast to {dims:?}");
        let mut strides: Vec<_> = own.map(|(&dim, &stride)| if dim == 1 { 0 } else { stride }).collect();
        strides.resize(dims.len(), 0);
        strides.reverse();
        Ok(Self { dims: dims.to_vec(), strides, ..self.clone() })
    }

    pub fn bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.count() * self.dtype.size());
        self.for_each_run(|run| bytes.extend_from_slice(run))?;
        Ok(bytes)
    }

    pub fn floats(&self) -> Result<Vec<f32>> {
        Ok(self.dtype.decode(&self.bytes()?, |value| value as f32))
    }

    pub fn numbers(&self) -> Result<Vec<f64>> {
        Ok(self.dtype.decode(&self.bytes()?, |value| value))
    }

    pub fn ints(&self) -> Result<Vec<i64>> {
        Ok(self.dtype.decode(&self.bytes()?, |value| value as i64))
    }

    pub fn put_bytes(&self, mut bytes: &[u8]) -> Result {
        assert_eq!(bytes.len(), self.count() * self.dtype.size(), "the result for {self}");
        self.for_each_run(|run| {
            let (first, rest) = bytes.split_at(run.len());
            run.copy_from_slice(first);
            bytes = rest;
        })
    }

    pub fn put<T: Copy + Into<f64>>(&self, values: &[T]) -> Result {
        self.put_bytes(&self.dtype.encode(values, T::into))
    }

    /// Fills the tensor with NaNs, for results that the vendor leaves undefined.
    pub fn poison(&self) -> Result {
        self.for_each_run(|run| run.fill(crate::runtime::memory::POISON))
    }

    /// Returns the first of the trailing axes that are contiguous, and how many elements they hold.
    fn dense_tail(&self) -> (usize, usize) {
        let mut axis = self.dims.len();
        let mut len = 1;
        while axis > 0 && (self.strides[axis - 1] == len || self.dims[axis - 1] == 1) {
            axis -= 1;
            len *= self.dims[axis];
        }
        (axis, len)
    }

    /// Visits the contiguous runs of elements in row-major order.
    fn for_each_run(&self, mut visit: impl FnMut(&mut [u8])) -> Result {
        if self.count() == 0 {
            return Ok(());
        }
        let size = self.dtype.size();
        let (outer, len) = self.dense_tail();
        Span::new(self.address(), self.extent() * size)?.with(|memory| {
            let mut index = vec![0; outer];
            let mut start = 0;
            for _ in 0..self.count() / len {
                visit(&mut memory[start * size..][..len * size]);
                for axis in (0..outer).rev() {
                    index[axis] += 1;
                    start += self.strides[axis];
                    if index[axis] < self.dims[axis] {
                        break;
                    }
                    start -= std::mem::take(&mut index[axis]) * self.strides[axis];
                }
            }
        });
        Ok(())
    }
}
