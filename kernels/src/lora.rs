//! Low-rank adapters: what a device adds to its linear layers, chosen row by row.
//!
//! A device has a fixed number of *slots*, each with room for one adapter. Changing what a slot holds takes no
//! device memory, so it cannot fail for lack of any.

use crate::{Device, Precision, Result};

#[derive(Clone, Copy, Debug)]
pub struct Slots {
    pub count: usize,
    /// No update has a higher rank.
    pub rank: usize,
    /// Never [`Precision::Int8`].
    pub precision: Precision,
}

/// `up · down`, which an adapter adds to one weight matrix. Both are row-major.
pub struct LowRank {
    pub rank: usize,
    /// `[rank, inputs]`.
    pub down: Vec<f32>,
    /// `[outputs, rank]`.
    pub up: Vec<f32>,
}

/// Which of a batch's rows the operations to come will have.
#[derive(Clone, Copy, PartialEq)]
pub enum Among {
    All,
    /// Those that [`Device::keep_wanted`] leaves.
    Wanted,
}

pub trait Adapt: Device {
    /// A [`LowRank`] in host memory, ready for a slot.
    type Update;
    /// What each slot adds to one linear layer.
    type Updates;
    /// Each row's slot.
    type Selection;

    fn new_selection(&mut self, slots: Slots, capacity: usize) -> Result<Self::Selection>;
    /// For a layer whose outputs are those of several *parts*, side by side. It counts as scratch.
    fn new_updates(&mut self, slots: Slots, inputs: usize, parts: &[usize]) -> Result<Self::Updates>;
    fn pack_update(&mut self, slots: Slots, update: &LowRank) -> Self::Update;
    /// Sets what a slot adds to each part, between steps.
    fn seat(
        &mut self,
        updates: &mut Self::Updates,
        slot: usize,
        parts: &[Option<Self::Update>],
    ) -> Result<()>;

    /// Before each [`Device::upload`]: the slot of each row, and the rows that are wanted.
    fn assign(&mut self, selection: &mut Self::Selection, slots: &[Option<usize>], wanted: &[usize]);
    /// Within a pass, before the updates that it is for.
    fn select(&mut self, selection: &mut Self::Selection, batch: &Self::Batch, among: Among) -> Result<()>;
    /// `out += up · down · input`, for each row with its own slot's matrices.
    fn add_updates(
        &mut self,
        updates: &Self::Updates,
        selection: &Self::Selection,
        input: &Self::Rows,
        out: &mut Self::Rows,
    ) -> Result<()>;
    /// `silu(gate) ⊙ up`, from rows that hold one after the other. An update has to come before this, so
    /// [`Device::load_gated`] will not do.
    fn gate(&mut self, both: &Self::Rows, out: &mut Self::Rows) -> Result<()>;
}
