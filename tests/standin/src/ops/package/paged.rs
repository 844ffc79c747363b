//! Sequences whose lengths and block tables are on the card, where a mistake is a kernel fault.

use std::ops::Range;

use crate::ops::prelude::*;

/// Returns the rows of each sequence, from running totals that start at 0 and end at `tokens`.
pub fn sequences(totals: &[i64], tokens: usize) -> Result<Vec<Range<usize>>> {
    let valid = totals.is_sorted() && totals.first() == Some(&0) && totals.last() == Some(&(tokens as i64));
    ensure!(valid, CORE_EXCEPTION, "{totals:?} are not running totals of {tokens} tokens");
    Ok(totals.windows(2).map(|pair| pair[0] as usize..pair[1] as usize).collect())
}

/// Returns the position of a sequence's first query.
pub fn first_position(context: i64, queries: usize) -> Result<usize> {
    usize::try_from(context - queries as i64)
        .map_err(|_| failure!(CORE_EXCEPTION, "{queries} queries have {context} keys"))
}

/// One sequence's rows in `[blocks, block size, ..]`.
pub struct Paged<'a> {
    cache: &'a Tensor,
    table: Vec<i64>,
}

impl<'a> Paged<'a> {
    pub fn new(cache: &'a Tensor, table: &Tensor, sequence: usize) -> Result<Self> {
        Ok(Self { cache, table: table.at(sequence).ints()? })
    }

    pub fn block(&self, row: usize) -> Result<i64> {
        let block = self.table.get(row / self.cache.dims[1]);
        block.copied().ok_or_else(|| {
            failure!(CORE_EXCEPTION, "the block table of {} ends before row {row}", self.cache)
        })
    }

    pub fn row(&self, row: usize) -> Result<Tensor> {
        Ok(self.cache.lookup(self.block(row)?)?.at(row % self.cache.dims[1]))
    }

    pub fn rows(&self, rows: impl Iterator<Item = usize>) -> Result<Vec<Vec<f32>>> {
        rows.map(|row| self.row(row)?.floats()).collect()
    }
}

/// Checks a `[blocks, block size, 1, width]` cache, the stride of its blocks, and a table for `batch` sequences.
pub fn check_cache(
    cache: &Tensor,
    dtype: DType,
    width: usize,
    stride: usize,
    table: &Tensor,
    batch: usize,
) -> Result {
    let [blocks, size, _, _] = cache.sizes()?;
    require!(
        size.is_multiple_of(16) && size <= 1024,
        "the blocks of {cache} must be multiples of 16, up to 1024"
    );
    require!(stride == cache.strides[0], "the stride of {cache} is not {stride}");
    cache.is(dtype, &[blocks, size, 1, width])?.at(0).dense()?;
    table.is(I32, &[batch, table.width()]).map(drop)
}
