//! The formats in which weight matrices are stored, one in each file. Every model can use all of them.
//!
//! The types of a matrix and of its scales say which format it has.

mod declared;
mod fp8;
mod int8;
pub mod msmodelslim;
mod mxfp4;
mod scales;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail};
use pypto_kernels::Element;
use safetensors::Dtype;

pub use self::declared::check_declared_format;
use self::fp8::Fp8;
use self::int8::Int8;
use self::msmodelslim::Calibrated;
use self::mxfp4::Mxfp4;
pub use self::scales::SCALE_NAMES;
use self::scales::Scales;
use super::{Checkpoint, Stored};

#[derive(Clone)]
pub enum Format {
    Float(Element),
    Int8(Int8),
    /// msModelSlim's static W8A8 is int8 whose input was calibrated too.
    Calibrated(Arc<Calibrated>),
    Fp8(Fp8),
    Mxfp4(Mxfp4),
}

impl Checkpoint {
    /// Finds the format of the matrix `name`, and takes the other tensors that belong to it.
    pub(super) fn take_format(&mut self, name: &str, stored: &Stored, shape: [usize; 2]) -> Result<Format> {
        if let Some(element) = stored.element().filter(|&element| element != Element::I8) {
            return Ok(Format::Float(element));
        }
        if ![Dtype::I8, Dtype::U8, Dtype::F8_E4M3].contains(&stored.dtype) {
            bail!("{}; expected BF16, F16, F32, F8_E4M3 or I8", stored.describe_type(name));
        }
        let module = name.strip_suffix(".weight").unwrap_or(name);
        if stored.dtype == Dtype::I8
            && let Some(calibrated) = self.take_calibrated(module, shape[0])?
        {
            return Ok(Format::Calibrated(calibrated.into()));
        }
        let scales = Scales::take(self, module)?;
        match stored.dtype {
            Dtype::F8_E4M3 => Fp8::new(scales, shape).map(Format::Fp8),
            _ if scales.are_exponents() => Mxfp4::new(scales, shape).map(Format::Mxfp4),
            Dtype::I8 => Int8::new(scales, shape).map(Format::Int8),
            _ => bail!("{}, which needs F8_E8M0 scales to be MXFP4", stored.describe_type(name)),
        }
    }
}

impl Format {
    pub fn stored_shape(&self, [rows, columns]: [usize; 2]) -> [usize; 2] {
        match self {
            Self::Mxfp4(_) => [rows, columns / 2],
            _ => [rows, columns],
        }
    }

    /// Decodes `rows` of a matrix that has this many `columns`.
    pub fn decode(&self, stored: &Stored, rows: Range<usize>, columns: usize) -> io::Result<Vec<f32>> {
        let mut out = vec![0.0; rows.len() * columns];
        match self {
            Self::Float(element) => element.read_floats(stored, rows.start * columns, &mut out)?,
            Self::Int8(scales) => int8::decode(&stored.read_rows(&rows)?, &scales.read(rows)?, &mut out),
            Self::Calibrated(layer) => int8::decode(&stored.read_rows(&rows)?, &layer.scales(rows), &mut out),
            Self::Fp8(fp8) => fp8.decode(&stored.read_rows(&rows)?, rows, &mut out)?,
            Self::Mxfp4(mxfp4) => mxfp4.decode(&stored.read_rows(&rows)?, rows, &mut out)?,
        }
        Ok(out)
    }
}
