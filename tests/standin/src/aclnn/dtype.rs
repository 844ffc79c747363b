//! Element types, and conversion to and from their bytes.

use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DType {
    F32,
    F16,
    Bf16,
    F64,
    I8,
    U8,
    I32,
    I64,
    U64,
    Bool,
}

pub use DType::*;

pub const FLOATS: &[DType] = &[F32, F16, Bf16];
pub const HALVES: &[DType] = &[F16, Bf16];
pub const INDICES: &[DType] = &[I32, I64];

impl DType {
    pub fn from_acl(code: i32) -> Result<Self> {
        Ok(match code {
            0 => F32,
            1 => F16,
            2 => I8,
            3 => I32,
            4 => U8,
            9 => I64,
            10 => U64,
            11 => F64,
            12 => Bool,
            27 => Bf16,
            _ => return Err(failure!(NN_INVALID, "data type {code} is not supported")),
        })
    }

    pub fn size(self) -> usize {
        match self {
            I8 | U8 | Bool => 1,
            F16 | Bf16 => 2,
            F32 | I32 => 4,
            F64 | I64 | U64 => 8,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, F32 | F16 | Bf16 | F64)
    }

    /// Values pass through `f64`, which the compiler removes where it changes nothing.
    pub fn decode<T>(self, bytes: &[u8], cast: impl Fn(f64) -> T) -> Vec<T> {
        fn each<const N: usize, T>(bytes: &[u8], read: impl Fn([u8; N]) -> T) -> Vec<T> {
            bytes.as_chunks().0.iter().map(|&element| read(element)).collect()
        }
        match self {
            F32 => each(bytes, |it| cast(f32::from_le_bytes(it).into())),
            F16 => each(bytes, |it| cast(from_f16(u16::from_le_bytes(it)).into())),
            Bf16 => each(bytes, |it| cast(f32::from_bits(u32::from(u16::from_le_bytes(it)) << 16).into())),
            F64 => each(bytes, |it| cast(f64::from_le_bytes(it))),
            I8 => each(bytes, |it| cast(i8::from_le_bytes(it).into())),
            U8 | Bool => each(bytes, |[it]| cast(it.into())),
            I32 => each(bytes, |it| cast(i32::from_le_bytes(it).into())),
            I64 => each(bytes, |it| cast(i64::from_le_bytes(it) as f64)),
            U64 => each(bytes, |it| cast(u64::from_le_bytes(it) as f64)),
        }
    }

    /// Floats round to the nearest even value; integers are cut toward zero and saturate.
    pub fn encode<T: Copy>(self, values: &[T], cast: impl Fn(T) -> f64) -> Vec<u8> {
        fn each<const N: usize, T: Copy>(values: &[T], write: impl Fn(T) -> [u8; N]) -> Vec<u8> {
            values.iter().map(|&value| write(value)).collect::<Vec<_>>().into_flattened()
        }
        match self {
            F32 => each(values, |it| (cast(it) as f32).to_le_bytes()),
            F16 => each(values, |it| to_f16(cast(it) as f32).to_le_bytes()),
            Bf16 => each(values, |it| to_bf16(cast(it) as f32).to_le_bytes()),
            F64 => each(values, |it| cast(it).to_le_bytes()),
            I8 => each(values, |it| (cast(it) as i8).to_le_bytes()),
            U8 => each(values, |it| [cast(it) as u8]),
            Bool => each(values, |it| [u8::from(cast(it) != 0.0)]),
            I32 => each(values, |it| (cast(it) as i32).to_le_bytes()),
            I64 => each(values, |it| (cast(it) as i64).to_le_bytes()),
            U64 => each(values, |it| (cast(it) as u64).to_le_bytes()),
        }
    }

    /// Returns the values as this type would hold them.
    pub fn round<T: Copy + Into<f64>>(self, values: &[T]) -> Vec<f32> {
        self.decode(&self.encode(values, T::into), |value| value as f32)
    }
}

fn to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    if value.is_nan() { 0x7fc0 } else { ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16 }
}

fn from_f16(bits: u16) -> f32 {
    let fraction = f32::from(bits & 0x3ff);
    let magnitude = match i32::from(bits >> 10 & 0x1f) {
        0 => fraction * 2_f32.powi(-24),
        31 if fraction == 0.0 => f32::INFINITY,
        31 => f32::NAN,
        exponent => (1024.0 + fraction) * 2_f32.powi(exponent - 25),
    };
    if bits >> 15 == 1 { -magnitude } else { magnitude }
}

fn to_f16(value: f32) -> u16 {
    if value.is_nan() {
        return 0x7e00;
    }
    let exponent = ((value.abs().to_bits() >> 23) as i32 - 127).clamp(-14, 16);
    // A count of the smallest steps at this exponent; a carry rolls into the exponent, and at last to infinity.
    let steps = (value.abs() * 2_f32.powi(10 - exponent)).round_ties_even().min(2048.0) as i32;
    (((exponent + 14) << 10) + steps).min(0x7c00) as u16 | u16::from(value.is_sign_negative()) << 15
}
