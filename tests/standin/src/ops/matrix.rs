//! The right-hand side of a product, in ND or FRACTAL_NZ, and the product itself.

use super::math::{dot, int_dot};
use super::prelude::*;
use crate::aclnn::tensor::dense_strides;

/// Columns are decoded this many at a time, which is a multiple of every NZ block's width and fits the cache.
const PANEL: usize = 32;
/// The rows of an NZ block.
const NZ_ROWS: usize = 16;

/// A `[K, N]` view, perhaps with a batch dimension in front.
#[derive(Clone)]
pub struct Matrix {
    pub view: Tensor,
    pub depth: usize,
    pub columns: usize,
    /// Whether memory holds it as `[N, K]`.
    transposed: bool,
    /// For NZ, the storage as `[.., rows, blocks, block width]` of the matrix that memory holds.
    blocks: Option<Tensor>,
}

impl Matrix {
    pub fn nd(view: &Tensor) -> Result<Self> {
        let (&[.., depth, columns], &[.., down, across]) = (&view.dims[..], &view.strides[..]) else {
            return Err(failure!(NN_INVALID, "{view} is not a matrix"));
        };
        Ok(Self { view: view.clone(), depth, columns, transposed: down < across, blocks: None })
    }

    pub fn nz(Nz(view): &Nz) -> Result<Self> {
        let matrix = Self::nd(view)?;
        require!(matrix.depth > 1 && matrix.columns > 1, "neither dimension of {view} may be 1 in NZ");
        require!(matrix.is_plain() && view.offset == 0, "{view} must be a whole matrix or its transpose");
        let (rows, row_len) = matrix.stored_shape();
        let width = 32 / view.dtype.size();
        let blocks = row_len.div_ceil(width);
        let padded_rows = rows.next_multiple_of(NZ_ROWS);
        let batch = &view.dims[..view.dims.len() - 2];
        let expected = [batch, &[blocks, padded_rows / NZ_ROWS, NZ_ROWS, width]].concat();
        require!(view.storage == expected, "{view} needs the storage {expected:?}, not {:?}", view.storage);
        let dims = [batch, &[blocks, padded_rows, width]].concat();
        let storage = Tensor { strides: dense_strides(&dims), dims, ..view.clone() };
        Ok(Self { blocks: Some(storage.swap(batch.len(), batch.len() + 1)), ..matrix })
    }

    pub fn stored_shape(&self) -> (usize, usize) {
        if self.transposed { (self.columns, self.depth) } else { (self.depth, self.columns) }
    }

    pub fn is_nz(&self) -> bool {
        self.blocks.is_some()
    }

    /// Returns whether the matrix is contiguous, but for the transposition.
    pub fn is_plain(&self) -> bool {
        self.view.is_dense() || self.view.along(self.view.dims.len() - 2).is_dense()
    }

    pub fn is_padded(&self) -> bool {
        self.blocks.as_ref().is_some_and(|blocks| blocks.count() != self.view.count())
    }

    pub fn at(&self, batch: usize) -> Self {
        Self { view: self.view.at(batch), blocks: self.blocks.as_ref().map(|it| it.at(batch)), ..*self }
    }

    /// `left` is `[M, K]`; the result is `[M, N]`.
    pub fn multiply(&self, left: &[f32]) -> Result<Vec<f32>> {
        self.product(left, |value| value as f32, dot)
    }

    pub fn multiply_int8(&self, left: &Tensor) -> Result<Vec<i32>> {
        let widen = |value| value as i16;
        self.product(&I8.decode(&left.bytes()?, widen), widen, int_dot)
    }

    fn product<T: Copy + Default, Sum: Copy + Default>(
        &self,
        left: &[T],
        cast: impl Fn(f64) -> T + Copy,
        dot: impl Fn(&[T], &[T]) -> Sum,
    ) -> Result<Vec<Sum>> {
        self.check_padding()?;
        let mut sums = vec![Sum::default(); left.len() / self.depth * self.columns];
        for first in (0..self.columns).step_by(PANEL) {
            let panel = self.panel(first, PANEL.min(self.columns - first), cast)?;
            for (row, sums) in left.chunks(self.depth).zip(sums.chunks_mut(self.columns)) {
                for (sum, column) in sums[first..].iter_mut().zip(panel.chunks(self.depth)) {
                    *sum = dot(row, column);
                }
            }
        }
        Ok(sums)
    }

    /// Decodes some columns, one after another.
    fn panel<T: Copy + Default>(
        &self,
        first: usize,
        count: usize,
        cast: impl Fn(f64) -> T,
    ) -> Result<Vec<T>> {
        let part = match (&self.blocks, self.transposed) {
            (None, true) => self.view.swap(0, 1).narrow(0, first, count),
            (None, false) => self.view.narrow(1, first, count),
            (Some(blocks), true) => blocks.narrow(0, first, count),
            (Some(blocks), false) => {
                let width = blocks.width();
                blocks.narrow(0, 0, self.depth).narrow(1, first / width, count.div_ceil(width))
            }
        };
        let values = part.dtype.decode(&part.bytes()?, cast);
        let rows = values.chunks(values.len() / part.dims[0]);
        if self.transposed {
            return Ok(rows.map(|row| &row[..self.depth]).collect::<Vec<_>>().concat());
        }
        let mut columns = Vec::with_capacity(count * self.depth);
        (0..count).for_each(|column| columns.extend(rows.clone().map(|row| row[column])));
        Ok(columns)
    }

    fn check_padding(&self) -> Result {
        let Some(blocks) = self.blocks.as_ref().filter(|_| self.is_padded()) else { return Ok(()) };
        let (rows, row_len) = self.stored_shape();
        let last = blocks.dims[1] - 1;
        let width = blocks.width();
        let used = row_len - last * width;
        for padding in [
            blocks.narrow(0, rows, blocks.dims[0] - rows),
            blocks.narrow(1, last, 1).narrow(2, used, width - used),
        ] {
            let zero = padding.bytes()?.iter().all(|&byte| byte == 0);
            ensure!(zero, CORE_EXCEPTION, "the padding of {} is not zero", self.view);
        }
        Ok(())
    }
}
