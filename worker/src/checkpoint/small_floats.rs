//! The 8-bit and 4-bit number formats of released checkpoints.

use std::sync::LazyLock;

/// FP4 E2M1, by nibble.
pub const E2M1: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// FP8 E4M3, by byte. It has no infinity, and a NaN for each sign.
pub static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| {
    std::array::from_fn(|byte| {
        let (exponent, mantissa) = ((byte >> 3 & 15) as i32, (byte & 7) as f32);
        let magnitude = match exponent {
            15 if mantissa == 7.0 => f32::NAN,
            0 => mantissa * 2_f32.powi(-9),
            _ => (8.0 + mantissa) * 2_f32.powi(exponent - 10),
        };
        if byte < 128 { magnitude } else { -magnitude }
    })
});

/// A scale that is only an exponent.
pub fn e8m0(byte: u8) -> f32 {
    match byte {
        0 => f32::MIN_POSITIVE / 2.0,
        255 => f32::NAN,
        _ => f32::from_bits(u32::from(byte) << 23),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_edges_of_each_format_are_as_specified() {
        let bytes = [0x01, 0x07, 0x08, 0x38, 0xb8, 0x7e];
        assert_eq!(bytes.map(|byte| E4M3[byte]), [1.0 / 512.0, 7.0 / 512.0, 1.0 / 64.0, 1.0, -1.0, 448.0]);
        assert!(E4M3[0x7f].is_nan() && E4M3[0xff].is_nan() && e8m0(255).is_nan());
        assert_eq!(
            [0, 127, 254].map(|byte| f64::from(e8m0(byte))),
            [-127, 0, 127].map(|power| 2_f64.powi(power))
        );
    }
}
