//! Reads the matrices whose weights are codes with a scale for each group of inputs: FP8, MXFP4 and packed integers.
//!
//! However such a matrix is stored, a rank's part of it becomes rows of codes. A device takes those as they are, or
//! decoded, and both come from one reader.

mod by_columns;
mod by_rows;
mod grouping;
mod number;
mod rectangle;
#[cfg(test)]
mod tests;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use pypto_kernels::{CodedRows, GroupStorage, Groups, Storage, int8};

use self::by_columns::ColumnReader;
pub use self::grouping::Grouping;
pub use self::number::Number;
use super::Stored;
use super::scales::Scales;
use super::tensor::bad_values;

/// This many rows are decoded at a time.
pub const BAND_ROWS: usize = 16;

/// A matrix whose tensors have passed their checks.
pub struct Coded {
    /// The name of the tensor of codes.
    pub name: String,
    pub number: Number,
    pub codes: Stored,
    pub scales: Scales,
    /// Each output has this many scales.
    pub groups: usize,
    pub grouping: Grouping,
    pub layout: Layout,
}

pub enum Layout {
    /// Each stored row is an output, and `block_rows` of them share their scales.
    Rows { block_rows: usize, zeros: Option<Stored> },
    /// Each stored column is an output, as in AWQ and GPTQ.
    Columns { packing: Packing, zeros: Stored },
}

/// How integers are packed into 32-bit words.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Packing {
    Awq,
    /// GPTQ's first format stores each zero point less one.
    GptqV1,
    GptqV2,
    CompressedTensors,
}

/// Gives some outputs of the whole matrix, with the codes of the kept inputs and the scales of all groups.
type Reader = Box<dyn Fn(Range<usize>) -> io::Result<CodedRows> + Send + Sync>;

/// The outputs and inputs of a matrix that one rank keeps.
pub struct Part {
    coded: Arc<Coded>,
    first_row: usize,
    /// The groups that have a kept input, in order.
    kept_groups: Vec<u32>,
    /// For each kept input, this has the index of its group among `kept_groups`.
    of_input: Arc<[u32]>,
    reader: Reader,
}

impl Coded {
    pub fn part(self: &Arc<Self>, rows: Range<usize>, columns: Range<usize>) -> Part {
        let (kept_groups, of_input) = self.grouping.keep(columns.clone());
        let first_row = rows.start;
        let coded = Arc::clone(self);
        let reader: Reader = match &self.layout {
            &Layout::Rows { block_rows, ref zeros } => {
                let zeros = zeros.clone();
                Box::new(move |rows| by_rows::read(&coded, block_rows, zeros.as_ref(), rows, &columns))
            }
            Layout::Columns { packing, zeros } => {
                let reader = ColumnReader::new(coded, *packing, zeros.clone(), rows, columns);
                Box::new(move |rows| reader.read(rows))
            }
        };
        Part { coded: Arc::clone(self), first_row, kept_groups, of_input: of_input.into(), reader }
    }

    fn bad_values(&self, complaint: &str) -> io::Error {
        bad_values(format!("tensor {} in {} {complaint}", self.name, self.codes.path().display()))
    }

    fn bad_scale(&self) -> io::Error {
        self.bad_values(&format!("or its scale {} holds NaN or infinity", self.scales.name))
    }
}

impl Part {
    /// Returns the codes, if they are of a kind that devices multiply.
    pub fn groups(self: &Arc<Self>) -> Option<Groups> {
        Some(Groups {
            code: self.coded.number.code()?,
            count: self.kept_groups.len(),
            of_input: Arc::clone(&self.of_input),
            storage: self.clone(),
        })
    }

    pub fn decode(&self, rows: Range<usize>, out: &mut [f32]) -> io::Result<()> {
        let CodedRows { codes, scales, zeros } = GroupStorage::read(self, rows)?;
        let values = self.coded.number.values();
        let runs: Vec<_> = self.of_input.chunk_by(u32::eq).map(|run| (run[0] as usize, run.len())).collect();
        let mut start = 0;
        for first_scale in (0..scales.len()).step_by(self.kept_groups.len()) {
            for &(group, len) in &runs {
                let scale = scales[first_scale + group];
                let zero = zeros.get(first_scale + group).map_or(0.0, |&zero| f32::from(zero));
                for (out, &code) in out[start..start + len].iter_mut().zip(&codes[start..]) {
                    *out = (values[usize::from(code)] - zero) * scale;
                }
                start += len;
            }
        }
        if int8::largest_magnitude(out).is_finite() { Ok(()) } else { Err(self.coded.bad_scale()) }
    }

    /// Drops the other groups from a table of `[rows, groups]`.
    fn keep_groups<T: Copy>(&self, table: Vec<T>) -> Vec<T> {
        if self.kept_groups.len() == self.coded.groups {
            return table;
        }
        let rows = table.chunks_exact(self.coded.groups);
        rows.flat_map(|row| self.kept_groups.iter().map(|&group| row[group as usize])).collect()
    }
}

impl GroupStorage for Part {
    fn read(&self, rows: Range<usize>) -> io::Result<CodedRows> {
        if rows.is_empty() {
            return Ok(CodedRows { codes: Vec::new(), scales: Vec::new(), zeros: Vec::new() });
        }
        let CodedRows { codes, scales, zeros } =
            (self.reader)(self.first_row + rows.start..self.first_row + rows.end)?;
        if self.coded.number.has_nan(&codes) {
            return Err(self.coded.bad_values("holds NaN"));
        }
        if !int8::largest_magnitude(&scales).is_finite() {
            return Err(self.coded.bad_scale());
        }
        Ok(CodedRows { codes, scales: self.keep_groups(scales), zeros: self.keep_groups(zeros) })
    }
}

impl Storage for Part {
    /// Devices read whole rows, which are float32.
    fn read(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        let row_bytes = self.of_input.len() * size_of::<f32>();
        let bands = out.chunks_mut(BAND_ROWS * row_bytes);
        for (first, out) in (offset / row_bytes..).step_by(BAND_ROWS).zip(bands) {
            let mut band = vec![0.0; out.len() / size_of::<f32>()];
            self.decode(first..first + out.len() / row_bytes, &mut band)?;
            out.copy_from_slice(bytemuck::cast_slice(&band));
        }
        Ok(())
    }
}
