//! FP8 E4M3, with a scale for each block, for each row or for the whole matrix.

use anyhow::Result;

use crate::checkpoint::Stored;
use crate::checkpoint::coded::{Coded, Grouping, Layout, Number};
use crate::checkpoint::scales::{Block, Scales};

/// The matrix must have one of the `blocks`.
pub fn coded(
    name: &str,
    codes: Stored,
    scales: Scales,
    shape: [usize; 2],
    blocks: &[Block],
) -> Result<Coded> {
    codes.check_shape(name, &[&shape])?;
    let [block_rows, block_columns] = scales.find_block(blocks, shape, false)?;
    Ok(Coded {
        name: name.into(),
        number: Number::Fp8,
        codes,
        scales,
        groups: shape[1].div_ceil(block_columns),
        grouping: Grouping::Even(block_columns),
        layout: Layout::Rows { block_rows, zeros: None },
    })
}
