//! MXFP4: two FP4 E2M1 values in each byte, the first in its low half, with a scale for each block within a row.

use std::io;
use std::ops::Range;

use anyhow::{Result, ensure};

use super::scales::Scales;

const BLOCK: usize = 32;
/// The value of each nibble.
const E2M1: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

#[derive(Clone)]
pub struct Mxfp4 {
    scales: Scales,
    row_blocks: usize,
}

impl Mxfp4 {
    pub fn new(scales: Scales, [rows, columns]: [usize; 2]) -> Result<Self> {
        let row_blocks = columns / BLOCK;
        scales.check_shape(&[&[rows, row_blocks]])?;
        ensure!(
            columns.is_multiple_of(BLOCK),
            "MXFP4 needs a multiple of {BLOCK} inputs, but a matrix has {columns}"
        );
        Ok(Self { scales, row_blocks })
    }

    pub fn decode(&self, bytes: &[u8], rows: Range<usize>, out: &mut [f32]) -> io::Result<()> {
        let scales = self.scales.read(rows.start * self.row_blocks..rows.end * self.row_blocks)?;
        for ((out, bytes), scale) in
            out.chunks_exact_mut(BLOCK).zip(bytes.chunks_exact(BLOCK / 2)).zip(scales)
        {
            for (pair, &byte) in out.as_chunks_mut().0.iter_mut().zip(bytes) {
                *pair = [E2M1[usize::from(byte & 15)] * scale, E2M1[usize::from(byte >> 4)] * scale];
            }
        }
        Ok(())
    }
}
