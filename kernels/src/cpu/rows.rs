//! Activations: `f32` rows, each padded with zeros to whole vectors.

use super::isa::tile::{LANES, Lanes};
use super::memory::Memory;
use crate::Result;

pub struct Rows {
    memory: Memory,
    len: usize,
    width: usize,
}

impl Rows {
    pub(super) fn new(capacity: usize, width: usize) -> Result<Self> {
        let bytes = capacity.saturating_mul(width.div_ceil(LANES) * size_of::<Lanes>());
        Ok(Self { memory: Memory::new(bytes)?, len: 0, width })
    }

    /// Replaces the contents with whole rows from the host.
    pub fn write(&mut self, values: &[f32]) {
        let width = self.width;
        let stride = self.blocks();
        let rows = self.resize(values.len() / width).chunks_exact_mut(stride);
        for (row, values) in rows.zip(values.chunks_exact(width)) {
            row.as_flattened_mut()[..width].copy_from_slice(values);
        }
    }

    #[inline(always)]
    pub fn values(&self, row: usize) -> &[f32] {
        &self.row(row).as_flattened()[..self.width]
    }

    pub(super) fn bytes(&self) -> usize {
        self.memory.bytes()
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn width(&self) -> usize {
        self.width
    }

    /// Returns the number of vectors in a row.
    pub(super) fn blocks(&self) -> usize {
        self.width.div_ceil(LANES)
    }

    pub(super) fn all(&self) -> &[Lanes] {
        &self.memory.view()[..self.len * self.blocks()]
    }

    pub(super) fn all_mut(&mut self) -> &mut [Lanes] {
        self.resize(self.len)
    }

    #[inline(always)]
    pub(super) fn row(&self, row: usize) -> &[Lanes] {
        &self.all()[row * self.blocks()..][..self.blocks()]
    }

    /// Keeps some runs of `run_rows` rows. `runs` is strictly increasing.
    pub(super) fn keep(&mut self, runs: &[usize], run_rows: usize) {
        let blocks = run_rows * self.blocks();
        let all = self.all_mut();
        for (to, from) in runs.iter().enumerate() {
            all.copy_within(from * blocks..(from + 1) * blocks, to * blocks);
        }
        self.len = runs.len() * run_rows;
    }

    /// Empties the buffer for rows of another width, which must be whole vectors and no more than it was made for.
    pub(super) fn reshape(&mut self, width: usize) {
        self.len = 0;
        self.width = width;
    }

    /// Sets the row count, keeping what the rows held, and returns them all.
    pub(super) fn resize(&mut self, len: usize) -> &mut [Lanes] {
        self.len = len;
        let vectors = len * self.blocks();
        &mut self.memory.view_mut()[..vectors]
    }
}
