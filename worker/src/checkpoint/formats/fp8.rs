//! FP8 E4M3, with a scale for each square block.

use std::io;
use std::ops::Range;
use std::sync::LazyLock;

use anyhow::Result;

use super::scales::Scales;

pub const BLOCK: usize = 128;

/// The value of each byte. The format has no infinity, and a NaN for each sign.
static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| {
    std::array::from_fn(|byte| {
        let exponent = (byte >> 3 & 15) as i32;
        let mantissa = (byte & 7) as f32;
        let magnitude = match exponent {
            15 if mantissa == 7.0 => f32::NAN,
            0 => mantissa * 2_f32.powi(-9),
            _ => (8.0 + mantissa) * 2_f32.powi(exponent - 10),
        };
        if byte < 128 { magnitude } else { -magnitude }
    })
});

#[derive(Clone)]
pub struct Fp8 {
    scales: Scales,
    columns: usize,
}

impl Fp8 {
    pub fn new(scales: Scales, [rows, columns]: [usize; 2]) -> Result<Self> {
        scales.check_shape(&[&[rows.div_ceil(BLOCK), columns.div_ceil(BLOCK)]])?;
        Ok(Self { scales, columns })
    }

    pub fn decode(&self, bytes: &[u8], rows: Range<usize>, out: &mut [f32]) -> io::Result<()> {
        let table = &*E4M3;
        let row_blocks = self.columns.div_ceil(BLOCK);
        let first_band = rows.start / BLOCK;
        let scales = self.scales.read(first_band * row_blocks..rows.end.div_ceil(BLOCK) * row_blocks)?;
        for (row, (out, bytes)) in rows.zip(out.chunks_mut(self.columns).zip(bytes.chunks(self.columns))) {
            let scales = &scales[(row / BLOCK - first_band) * row_blocks..];
            for ((out, bytes), scale) in out.chunks_mut(BLOCK).zip(bytes.chunks(BLOCK)).zip(scales) {
                for (out, &byte) in out.iter_mut().zip(bytes) {
                    *out = table[usize::from(byte)] * scale;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_edges_of_e4m3_are_as_specified() {
        let bytes = [0x01, 0x07, 0x08, 0x38, 0xb8, 0x7e];
        assert_eq!(bytes.map(|byte| E4M3[byte]), [1.0 / 512.0, 7.0 / 512.0, 1.0 / 64.0, 1.0, -1.0, 448.0]);
        assert!(E4M3[0x7f].is_nan() && E4M3[0xff].is_nan());
    }
}
