//! Symmetric int8, with a scale for each row or one for the whole matrix.

use std::io;
use std::ops::Range;

use anyhow::Result;

use crate::checkpoint::scales::Scales;

#[derive(Clone)]
pub struct Int8(Scales);

impl Int8 {
    pub fn new(scales: Scales, [rows, _]: [usize; 2]) -> Result<Self> {
        scales.check_shape(&[&[rows, 1], &[rows], &[1, 1], &[1], &[]])?;
        Ok(Self(scales))
    }

    /// Reads the scale of each of `rows`.
    pub fn read(&self, rows: Range<usize>) -> io::Result<Vec<f32>> {
        match self.0.count() {
            1 => Ok(self.0.read(0..1)?.repeat(rows.len())),
            _ => self.0.read(rows),
        }
    }
}

/// Decodes one row for each of `scales`.
pub fn decode(bytes: &[u8], scales: &[f32], out: &mut [f32]) {
    let columns = bytes.len() / scales.len();
    for ((out, bytes), scale) in out.chunks_mut(columns).zip(bytes.chunks(columns)).zip(scales) {
        for (out, byte) in out.iter_mut().zip(bytes) {
            *out = f32::from(byte.cast_signed()) * scale;
        }
    }
}
