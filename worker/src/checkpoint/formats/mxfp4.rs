//! MXFP4: two FP4 E2M1 values in each byte, the first in its low half, with a scale for each block within a row.

use anyhow::{Result, ensure};

use crate::checkpoint::Stored;
use crate::checkpoint::coded::{Coded, Grouping, Layout, Number};
use crate::checkpoint::scales::Scales;

const BLOCK: usize = 32;

pub fn coded(name: &str, codes: Stored, scales: Scales, [rows, columns]: [usize; 2]) -> Result<Coded> {
    let groups = columns / BLOCK;
    scales.check_shape(&[&[rows, groups]])?;
    ensure!(
        columns.is_multiple_of(BLOCK),
        "MXFP4 needs a multiple of {BLOCK} inputs, but {name} has {columns}"
    );
    codes.check_shape(name, &[&[rows, columns / 2]])?;
    Ok(Coded {
        name: name.into(),
        number: Number::Fp4,
        codes,
        scales,
        groups,
        grouping: Grouping::Even(BLOCK),
        layout: Layout::Rows { block_rows: 1, zeros: None },
    })
}
