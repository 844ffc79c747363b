//! The formats in which weight matrices are stored, one in each file. Every model can use all of them.
//!
//! The names and types of a matrix and of its scales say which format it has.

mod declared;
mod fp8;
mod int8;
pub mod msmodelslim;
mod mxfp4;
mod packed;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail};
use pypto_kernels::Element;
use safetensors::Dtype;

pub use self::declared::Declared;
use self::int8::Int8;
use self::msmodelslim::Calibrated;
use super::coded::Coded;
use super::scales::Scales;
use super::{Checkpoint, Stored};

#[derive(Clone)]
pub enum Format {
    Float(Element),
    Int8(Int8),
    /// msModelSlim's static W8A8 is int8 whose input was calibrated too.
    Calibrated(Arc<Calibrated>),
    /// This is FP8, MXFP4 or packed integers.
    Coded(Arc<Coded>),
}

impl Checkpoint {
    /// Takes the values of the matrix `name` and the other tensors that belong to it, and finds their format.
    pub(super) fn take_matrix(&mut self, name: &str, shape: [usize; 2]) -> Result<(Stored, Format)> {
        let coded = |coded: Coded| (coded.codes.clone(), Format::Coded(coded.into()));
        let module = name.strip_suffix(".weight").unwrap_or(name);
        if self.is_packed(module) {
            return self.take_packed(module, shape).map(coded);
        }
        let stored = self.take_stored(name)?;
        let format = if let Some(element) = stored.element().filter(|&element| element != Element::I8) {
            Format::Float(element)
        } else if ![Dtype::I8, Dtype::U8, Dtype::F8_E4M3].contains(&stored.dtype) {
            bail!("{}; expected BF16, F16, F32, F8_E4M3 or I8", stored.describe_type(name));
        } else if stored.dtype == Dtype::I8
            && let Some(calibrated) = self.take_calibrated(module, shape[0])?
        {
            Format::Calibrated(calibrated.into())
        } else {
            let scales = Scales::take(self, module)?;
            match stored.dtype {
                Dtype::F8_E4M3 => {
                    return fp8::coded(name, stored, scales, shape, &self.declared.blocks).map(coded);
                }
                _ if scales.are_exponents() => return mxfp4::coded(name, stored, scales, shape).map(coded),
                Dtype::I8 => Format::Int8(Int8::new(scales, shape)?),
                _ => bail!("{}, which needs F8_E8M0 scales to be MXFP4", stored.describe_type(name)),
            }
        };
        stored.check_shape(name, &[&shape])?;
        Ok((stored, format))
    }
}

impl Format {
    /// Decodes `rows` of a matrix that has this many `columns`.
    pub fn decode(&self, stored: &Stored, rows: Range<usize>, columns: usize) -> io::Result<Vec<f32>> {
        let mut out = vec![0.0; rows.len() * columns];
        match self {
            Self::Float(element) => element.read_floats(stored, rows.start * columns, &mut out)?,
            Self::Int8(scales) => int8::decode(&stored.read_rows(&rows)?, &scales.read(rows)?, &mut out),
            Self::Calibrated(layer) => int8::decode(&stored.read_rows(&rows)?, &layer.scales(rows), &mut out),
            Self::Coded(coded) => coded.part(rows.clone(), 0..columns).decode(0..rows.len(), &mut out)?,
        }
        Ok(out)
    }
}
