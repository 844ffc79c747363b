//! LoRA: low-rank updates that a device adds to its linear layers, chosen row by row.
//!
//! A device has a fixed number of *slots*, each with room for one adapter. Changing what a slot holds takes no
//! device memory, so it cannot fail for lack of any.

use super::Device;
use crate::{Result, WeightFormat};

#[derive(Clone, Copy, Debug)]
pub struct Slots {
    pub count: usize,
    /// No update has a higher rank than this.
    pub rank: usize,
    /// Adapters are never held in [`WeightFormat::Int8`].
    pub format: WeightFormat,
}

/// An adapter adds `up · down` to one weight matrix. Both are row-major.
pub struct LowRank {
    pub rank: usize,
    /// LoRA's A matrix, `[rank, inputs]`.
    pub down: Vec<f32>,
    /// LoRA's B matrix, `[outputs, rank]`.
    pub up: Vec<f32>,
}

/// Which of a batch's rows the operations to come will have.
#[derive(Clone, Copy, PartialEq)]
pub enum RowSet {
    All,
    /// The rows that [`Device::keep_wanted`] leaves.
    Wanted,
}

pub trait Lora: Device {
    /// A [`LowRank`] in host memory, ready for a slot.
    type Update;
    /// What each slot adds to one linear layer.
    type Updates;
    /// The slot of each row.
    type Selection;

    fn new_selection(&mut self, slots: Slots, capacity: usize) -> Result<Self::Selection>;
    /// Makes room for a layer whose outputs are those of several `parts`, side by side. It counts as scratch.
    fn new_updates(&mut self, slots: Slots, inputs: usize, parts: &[usize]) -> Result<Self::Updates>;
    fn pack_update(&mut self, slots: Slots, update: &LowRank) -> Self::Update;
    /// Sets what a slot adds to each part, between steps.
    fn assign_slot(
        &mut self,
        updates: &mut Self::Updates,
        slot: usize,
        parts: &[Option<Self::Update>],
    ) -> Result<()>;

    /// Before each [`Device::upload`], this gives the slot of each row, and the rows that are wanted.
    fn set_row_slots(&mut self, selection: &mut Self::Selection, slots: &[Option<usize>], wanted: &[usize]);
    /// Within a pass, this says which rows the updates that follow will have.
    fn select(&mut self, selection: &mut Self::Selection, batch: &Self::Batch, row_set: RowSet)
    -> Result<()>;
    /// Computes `out += up · down · input`, for each row with its own slot's matrices.
    fn add_updates(
        &mut self,
        updates: &Self::Updates,
        selection: &Self::Selection,
        input: &Self::Rows,
        out: &mut Self::Rows,
    ) -> Result<()>;
}
