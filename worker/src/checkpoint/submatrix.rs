//! A rectangle of a stored matrix. Nothing outside it is read.

use std::io;
use std::ops::Range;

use pypto_kernels::Storage;

use super::Stored;

pub struct Submatrix {
    stored: Stored,
    start: usize,
    row_bytes: usize,
    stride: usize,
}

impl Stored {
    pub fn submatrix(&self, rows: &Range<usize>, columns: &Range<usize>) -> Submatrix {
        let bytes = self.dtype.bitsize() / 8;
        let stride = self.shape[1] * bytes;
        let start = rows.start * stride + columns.start * bytes;
        Submatrix { stored: self.clone(), start, row_bytes: columns.len() * bytes, stride }
    }
}

impl Storage for Submatrix {
    /// Devices read whole rows.
    fn read(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        if self.row_bytes == self.stride {
            return self.stored.read(self.start + offset, out);
        }
        let mut rows = (offset / self.row_bytes..).zip(out.chunks_mut(self.row_bytes));
        rows.try_for_each(|(row, out)| self.stored.read(self.start + row * self.stride, out))
    }
}
