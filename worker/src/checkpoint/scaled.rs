//! Matrices as DeepSeek stores them: `X.weight`, with `X.scale` beside it when it is quantized.
//!
//! The types of the two say which format it is, whatever config.json claims. Rows are decoded as they
//! are read, and quantizing at load uses the very arithmetic that `convert` does.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail};
use pypto_kernels::{Element, Matrix, Precision, Storage, int8};
use safetensors::Dtype;

use super::small_floats::{E2M1, E4M3, e8m0};
use super::{Checkpoint, Stored, bad_values};

const FP8_BLOCK: usize = 128;
const FP4_BLOCK: usize = 32;
/// Rows decoded at a time while looking for their scales.
const SCAN_ROWS: usize = 16;

#[derive(Clone)]
enum Format {
    Float(Element),
    /// Each with its scales: one for a row, one for a square block, and one for a block within a row.
    Int8(Stored),
    Fp8(Stored),
    Fp4(Stored),
}

#[derive(Clone)]
pub struct Scaled {
    pub name: String,
    /// Of the whole matrix, once decoded.
    pub shape: [usize; 2],
    stored: Stored,
    format: Format,
    /// The part that is kept.
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Checkpoint {
    pub fn scaled(&mut self, name: &str, shape: [usize; 2]) -> Result<Scaled> {
        let ([rows, columns], stored) = (shape, self.take_stored(name)?);
        let format = match stored.element() {
            Some(element @ (Element::F32 | Element::F16 | Element::Bf16)) => Format::Float(element),
            _ if [Dtype::I8, Dtype::U8, Dtype::F8_E4M3].contains(&stored.dtype) => {
                self.format_by_scale(name, &stored, shape)?
            }
            _ => bail!("{}; expected BF16, F16, F32, F8_E4M3 or I8", stored.describe_type(name)),
        };
        let stored_columns = if matches!(format, Format::Fp4(_)) { columns / 2 } else { columns };
        stored.check_shape(name, &[&[rows, stored_columns]])?;
        Ok(Scaled { name: name.into(), shape, stored, format, rows: 0..rows, columns: 0..columns })
    }

    fn format_by_scale(
        &mut self,
        name: &str,
        weight: &Stored,
        [rows, columns]: [usize; 2],
    ) -> Result<Format> {
        let module = name.strip_suffix(".weight").unwrap_or(name);
        let name = format!("{module}.{}", if self.is_msmodelslim() { "weight_scale" } else { "scale" });
        let scale = self.take_stored(&name)?;
        Ok(match (weight.dtype, scale.dtype) {
            (Dtype::F8_E4M3, Dtype::F8_E8M0 | Dtype::F32) => {
                scale.check_shape(&name, &[&[rows.div_ceil(FP8_BLOCK), columns.div_ceil(FP8_BLOCK)]])?;
                Format::Fp8(scale)
            }
            (Dtype::I8 | Dtype::U8, Dtype::F8_E8M0) if columns.is_multiple_of(FP4_BLOCK) => {
                scale.check_shape(&name, &[&[rows, columns / FP4_BLOCK]])?;
                Format::Fp4(scale)
            }
            (Dtype::I8, Dtype::F32) => {
                scale.check_shape(&name, &[&[rows], &[rows, 1]])?;
                Format::Int8(scale)
            }
            (weight, _) => bail!(
                "{}, and its weight {weight}; expected F32 for an INT8 weight, or F8_E8M0 for FP8 or MXFP4",
                scale.describe_type(&name)
            ),
        })
    }
}

impl Scaled {
    pub fn outputs(self, rows: Range<usize>) -> Self {
        Self { rows, ..self }
    }

    pub fn inputs(self, columns: Range<usize>) -> Self {
        Self { columns, ..self }
    }

    pub fn is_int8(&self) -> bool {
        matches!(self.format, Format::Int8(_))
    }

    pub fn has_scales(&self) -> bool {
        !matches!(self.format, Format::Float(_))
    }

    pub fn elements(&self) -> u64 {
        self.rows.len() as u64 * self.columns.len() as u64
    }

    /// The part that is kept, for a device that will hold it in `precision`.
    pub fn matrix(&self, precision: Precision) -> io::Result<Matrix> {
        let (element, scales, storage): (_, _, Arc<dyn Storage>) = match &self.format {
            Format::Int8(scale) => {
                let scales = self.read_scales(scale, self.rows.clone())?;
                (Element::I8, Some(scales), Arc::new(self.stored.window(&self.rows, &self.columns)))
            }
            _ if precision == Precision::Int8 => {
                let scales = self.find_int8_scales()?;
                (
                    Element::I8,
                    Some(scales.clone()),
                    Arc::new(Decoded { source: self.clone(), scales: Some(scales) }),
                )
            }
            Format::Float(element) => {
                (*element, None, Arc::new(self.stored.window(&self.rows, &self.columns)))
            }
            _ => (Element::F32, None, Arc::new(Decoded { source: self.clone(), scales: None })),
        };
        Ok(Matrix {
            rows: self.rows.len(),
            columns: self.columns.len(),
            element,
            storage,
            scales,
            bias: None,
            calibration: None,
        })
    }

    /// Rows of the whole matrix, at its whole width.
    pub fn decode(&self, rows: Range<usize>) -> io::Result<Vec<f32>> {
        let columns = self.shape[1];
        let mut out = vec![0.0; rows.len() * columns];
        let bytes = |row_bytes: usize| {
            let mut bytes = vec![0; rows.len() * row_bytes];
            self.stored.read(rows.start * row_bytes, &mut bytes).map(|()| bytes)
        };
        match &self.format {
            Format::Float(element) => element.read_floats(&self.stored, rows.start * columns, &mut out)?,
            Format::Int8(scale) => {
                Element::I8.read_floats(&self.stored, rows.start * columns, &mut out)?;
                for (row, scale) in out.chunks_exact_mut(columns).zip(self.read_scales(scale, rows)?) {
                    row.iter_mut().for_each(|value| *value *= scale);
                }
            }
            Format::Fp8(scale) => {
                let (blocks, first, table) = (columns.div_ceil(FP8_BLOCK), rows.start / FP8_BLOCK, &*E4M3);
                let scales =
                    self.read_scales(scale, first * blocks..rows.end.div_ceil(FP8_BLOCK) * blocks)?;
                let bytes = bytes(columns)?;
                for (row, (out, bytes)) in
                    (rows.start..).zip(out.chunks_mut(columns).zip(bytes.chunks(columns)))
                {
                    let scales = &scales[(row / FP8_BLOCK - first) * blocks..];
                    for ((out, bytes), scale) in
                        out.chunks_mut(FP8_BLOCK).zip(bytes.chunks(FP8_BLOCK)).zip(scales)
                    {
                        out.iter_mut()
                            .zip(bytes)
                            .for_each(|(out, &byte)| *out = table[byte as usize] * scale);
                    }
                }
            }
            Format::Fp4(scale) => {
                let blocks = columns / FP4_BLOCK;
                let (bytes, scales) =
                    (bytes(columns / 2)?, self.read_scales(scale, rows.start * blocks..rows.end * blocks)?);
                for ((out, bytes), scale) in
                    out.chunks_exact_mut(FP4_BLOCK).zip(bytes.chunks_exact(FP4_BLOCK / 2)).zip(scales)
                {
                    for (pair, &byte) in out.as_chunks_mut().0.iter_mut().zip(bytes) {
                        *pair = [E2M1[byte as usize & 15] * scale, E2M1[byte as usize >> 4] * scale];
                    }
                }
            }
        }
        self.check_finite(out)
    }

    fn read_scales(&self, stored: &Stored, range: Range<usize>) -> io::Result<Vec<f32>> {
        let mut scales = vec![0.0; range.len()];
        if stored.dtype == Dtype::F32 {
            Element::F32.read_floats(stored, range.start, &mut scales)?;
        } else {
            let mut bytes = vec![0; range.len()];
            stored.read(range.start, &mut bytes)?;
            scales.iter_mut().zip(bytes).for_each(|(scale, byte)| *scale = e8m0(byte));
        }
        self.check_finite(scales)
    }

    fn check_finite(&self, values: Vec<f32>) -> io::Result<Vec<f32>> {
        if int8::largest_magnitude(&values).is_finite() {
            return Ok(values);
        }
        let place = self.stored.path().display();
        let message = format!("tensor {} in {place} or its scale holds NaN or infinity", self.name);
        Err(bad_values(message))
    }

    /// A scale comes from a whole row, even if only some columns are kept.
    fn find_int8_scales(&self) -> io::Result<Vec<f32>> {
        let mut scales = Vec::with_capacity(self.rows.len());
        for first in self.rows.clone().step_by(SCAN_ROWS) {
            let rows = self.decode(first..self.rows.end.min(first + SCAN_ROWS))?;
            scales.extend(rows.chunks_exact(self.shape[1]).map(int8::scale));
        }
        Ok(scales)
    }
}

/// The kept part of a matrix in float32, or in int8 when it has scales.
struct Decoded {
    source: Scaled,
    scales: Option<Vec<f32>>,
}

impl Storage for Decoded {
    /// Devices read whole rows.
    fn read(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        let Scaled { shape, rows, columns, .. } = &self.source;
        let row_bytes = columns.len() * if self.scales.is_some() { 1 } else { 4 };
        for (first, out) in
            (offset / row_bytes..).step_by(SCAN_ROWS).zip(out.chunks_mut(SCAN_ROWS * row_bytes))
        {
            let values =
                self.source.decode(rows.start + first..rows.start + first + out.len() / row_bytes)?;
            for (row, (values, out)) in
                (first..).zip(values.chunks_exact(shape[1]).zip(out.chunks_mut(row_bytes)))
            {
                match &self.scales {
                    Some(scales) => int8::quantize(&values[columns.clone()], scales[row], out),
                    None => out.copy_from_slice(bytemuck::cast_slice(&values[columns.clone()])),
                }
            }
        }
        Ok(())
    }
}
