//! LoRA on the CPU. A task takes a few rows of one slot through both matrices of one part. A row's sums
//! have the same order whichever rows are with it, and a row without an adapter is not touched.

use std::ops::Range;
use std::sync::Arc;

use half::bf16;

use super::isa::tile::{LANES, Lanes, Weight};
use super::isa::{Simd, vectorised, with_simd};
use super::runtime::disjoint::Disjoint;
use super::{Cpu, Rows};
use crate::ops::lora::{Lora, LowRank, RowSet, Slots};
use crate::{Result, WeightFormat};

/// This many input rows share each load of a weight.
const TASK_ROWS: usize = 4;
/// A pass takes this many rows of `down`, so that even one row of input has several sums under way.
const PASS_RANKS: usize = 4;

/// LoRA's two matrices, padded with zeros to whole vectors and whole passes, in the order in which they are read.
pub struct Factors<W> {
    rank: usize,
    /// The A matrix, ordered by pass and then by block of inputs.
    down: Vec<[[W; LANES]; PASS_RANKS]>,
    /// The B matrix, ordered by block of outputs and then by rank.
    up: Vec<[W; LANES]>,
}

#[derive(Clone)]
pub enum Update {
    Float32(Arc<Factors<f32>>),
    Bfloat16(Arc<Factors<bf16>>),
}

pub struct Updates {
    /// The output columns of each part.
    parts: Vec<Range<usize>>,
    /// Each slot's update for each part.
    slots: Vec<Vec<Option<Update>>>,
}

#[derive(Default)]
pub struct Selection {
    all: Vec<Option<usize>>,
    wanted: Vec<Option<usize>>,
    /// Each band is a slot and up to [`TASK_ROWS`] of its rows.
    bands: Vec<(usize, Vec<usize>)>,
}

impl<W: Weight> Factors<W> {
    fn new(&LowRank { rank, ref down, ref up }: &LowRank) -> Self {
        let inputs = down.len() / rank;
        let outputs = up.len() / rank;
        let passes = rank.div_ceil(PASS_RANKS);
        let blocks = inputs.div_ceil(LANES);
        let zeros = [W::zeroed(); LANES];
        let mut packed = Self {
            rank: passes * PASS_RANKS,
            down: vec![[zeros; PASS_RANKS]; passes * blocks],
            up: vec![zeros; outputs.div_ceil(LANES) * passes * PASS_RANKS],
        };
        for (k, row) in down.chunks_exact(inputs).enumerate() {
            for (input, &value) in row.iter().enumerate() {
                packed.down[k / PASS_RANKS * blocks + input / LANES][k % PASS_RANKS][input % LANES] =
                    W::from_f32(value);
            }
        }
        for (output, row) in up.chunks_exact(rank).enumerate() {
            for (k, &value) in row.iter().enumerate() {
                packed.up[output / LANES * packed.rank + k][output % LANES] = W::from_f32(value);
            }
        }
        packed
    }

    /// Adds the update of `inputs` to `outs`. `inner` is scratch for `down · input`, by rank and then row.
    #[inline(always)]
    fn add<S: Simd, const R: usize>(
        &self,
        simd: S,
        inputs: [&[Lanes]; R],
        inner: &mut Vec<[f32; TASK_ROWS]>,
        outs: [&mut [f32]; R],
    ) {
        inner.clear();
        for pass in self.down.chunks_exact(inputs[0].len()) {
            let mut sums = [[simd.splat(0.0); R]; PASS_RANKS];
            for (block, weights) in pass.iter().enumerate() {
                for k in 0..PASS_RANKS {
                    let weights = widen(simd, &weights[k]);
                    for r in 0..R {
                        sums[k][r] = simd.mul_add(simd.load(&inputs[r][block]), weights, sums[k][r]);
                    }
                }
            }
            for sums in sums {
                let mut values = [0.0; TASK_ROWS];
                for r in 0..R {
                    values[r] = simd.sum_lanes(sums[r]);
                }
                inner.push(values);
            }
        }
        for (block, weights) in self.up.chunks_exact(self.rank).enumerate() {
            let mut sums = [simd.splat(0.0); R];
            for (weights, inner) in weights.iter().zip(&*inner) {
                let weights = widen(simd, weights);
                for r in 0..R {
                    sums[r] = simd.mul_add(simd.splat(inner[r]), weights, sums[r]);
                }
            }
            for r in 0..R {
                let out = &mut outs[r][block * LANES..];
                match out.first_chunk_mut() {
                    Some(out) => *out = simd.lanes(simd.add(simd.load(out), sums[r])),
                    None => {
                        for (out, sum) in out.iter_mut().zip(simd.lanes(sums[r])) {
                            *out += sum;
                        }
                    }
                }
            }
        }
    }

    /// Adds the update to a band of `rows`. `out` gives the part's columns of a row.
    fn add_to_rows<'a>(
        &self,
        simd: impl Simd,
        rows: &[usize],
        input: &Rows,
        inner: &mut Vec<[f32; TASK_ROWS]>,
        out: impl Fn(usize) -> &'a mut [f32],
    ) {
        macro_rules! add {
            ($($row:ident),+) => {
                vectorised!(simd, self.add(simd, [$(input.row($row)),+], inner, [$(out($row)),+]))
            };
        }
        match *rows {
            [a] => add!(a),
            [a, b] => add!(a, b),
            [a, b, c] => add!(a, b, c),
            [a, b, c, d] => add!(a, b, c, d),
            _ => unreachable!("a band of {} rows", rows.len()),
        }
    }
}

#[inline(always)]
fn widen<S: Simd, W: Weight>(simd: S, weights: &[W; LANES]) -> S::Vector {
    let mut lanes = [0.0; LANES];
    for lane in 0..LANES {
        lanes[lane] = Weight::to_f32(weights[lane]);
    }
    simd.load(&lanes)
}

impl Lora for Cpu {
    type Update = Update;
    type Updates = Updates;
    type Selection = Selection;

    fn new_selection(&mut self, _: Slots, _: usize) -> Result<Selection> {
        Ok(Selection::default())
    }

    fn new_updates(&mut self, slots: Slots, _: usize, parts: &[usize]) -> Result<Updates> {
        let mut columns = Vec::new();
        let mut start = 0;
        for outputs in parts {
            columns.push(start..start + outputs);
            start += outputs;
        }
        Ok(Updates { parts: columns, slots: vec![vec![None; parts.len()]; slots.count] })
    }

    fn pack_update(&mut self, slots: Slots, update: &LowRank) -> Update {
        match slots.format {
            WeightFormat::Float32 => Update::Float32(Factors::new(update).into()),
            _ => Update::Bfloat16(Factors::new(update).into()),
        }
    }

    fn assign_slot(&mut self, updates: &mut Updates, slot: usize, parts: &[Option<Update>]) -> Result<()> {
        updates.slots[slot].clone_from_slice(parts);
        Ok(())
    }

    fn set_row_slots(&mut self, selection: &mut Selection, slots: &[Option<usize>], wanted: &[usize]) {
        slots.clone_into(&mut selection.all);
        selection.wanted = wanted.iter().map(|&row| slots[row]).collect();
    }

    fn select(&mut self, selection: &mut Selection, _: &Self::Batch, row_set: RowSet) -> Result<()> {
        let slots = if row_set == RowSet::All { &selection.all } else { &selection.wanted };
        let mut rows: Vec<_> =
            slots.iter().zip(0..).filter_map(|(slot, row)| Some(((*slot)?, row))).collect();
        rows.sort_unstable();
        let bands = rows.chunk_by(|a, b| a.0 == b.0).flat_map(|rows| rows.chunks(TASK_ROWS));
        selection.bands = bands.map(|band| (band[0].0, band.iter().map(|&(_, row)| row).collect())).collect();
        Ok(())
    }

    fn add_updates(
        &mut self,
        updates: &Updates,
        selection: &Selection,
        input: &Rows,
        out: &mut Rows,
    ) -> Result<()> {
        let stride = out.blocks() * LANES;
        let parts = updates.parts.len();
        let out = Disjoint::new(out.resize(input.len()).as_flattened_mut());
        let mut scratch = vec![Vec::new(); self.pool.threads()];
        self.pool.run_with(&mut scratch, selection.bands.len() * parts, |task, inner| {
            let (slot, rows) = &selection.bands[task / parts];
            let columns = &updates.parts[task % parts];
            // SAFETY: each task has its own columns of its own rows, and asks for each row once.
            let out = |row: usize| unsafe { out.part(row * stride + columns.start, columns.len()) };
            with_simd!(self.isa, simd => match &updates.slots[*slot][task % parts] {
                Some(Update::Float32(factors)) => factors.add_to_rows(simd, rows, input, inner, out),
                Some(Update::Bfloat16(factors)) => factors.add_to_rows(simd, rows, input, inner, out),
                None => {}
            });
        });
        Ok(())
    }
}
