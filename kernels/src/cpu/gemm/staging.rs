//! A linear layer's input, encoded for the multipliers and in the order in which they read it.

use std::ops::Range;

use super::hadamard::hadamard;
use super::microkernel::Bands;
use super::pack::Packed;
use crate::Result;
use crate::cpu::isa::math::int8_scale;
use crate::cpu::isa::tile::{LANES, Lanes, Weight};
use crate::cpu::isa::{Dot, vectorised};
use crate::cpu::memory::Memory;
use crate::cpu::runtime::disjoint::Disjoint;
use crate::cpu::runtime::thread_pool::ThreadPool;

/// Gives the rows of a layer's input by number.
pub type Input<'a> = &'a (dyn Fn(usize) -> &'a [Lanes] + Sync);

pub struct Staging {
    /// The encoded inputs, band after band.
    pub inputs: Memory,
    /// The quantization scale of each row, which is 1 unless the layer is int8.
    pub scales: Vec<f32>,
    /// The layer's parts that have any rows.
    pub parts: Vec<Part>,
    /// The rows of each band, over all parts.
    bands: Vec<Range<usize>>,
    /// Each thread's copy of the row that it is putting through the Hadamard transform.
    rotated_rows: Vec<Vec<Lanes>>,
}

/// The rows that go through one part of a layer, such as one expert.
pub struct Part {
    pub index: usize,
    first_row: usize,
    pub bands: Bands,
}

impl Part {
    #[inline(always)]
    pub fn rows(&self, band: usize) -> Range<usize> {
        let rows = self.bands.rows(band);
        self.first_row + rows.start..self.first_row + rows.end
    }
}

impl Staging {
    pub fn new(bytes: usize) -> Result<Self> {
        Ok(Self {
            inputs: Memory::new(bytes)?,
            scales: Vec::new(),
            parts: Vec::new(),
            bands: Vec::new(),
            rotated_rows: Vec::new(),
        })
    }

    pub fn bytes(&self) -> usize {
        self.inputs.bytes()
    }

    fn cut_into_bands<S: Dot<W>, W: Weight>(&mut self, counts: &[usize]) {
        self.parts.clear();
        self.bands.clear();
        let mut first_row = 0;
        for (index, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
            let part = Part { index, first_row, bands: Bands::new::<S, W>(count) };
            self.bands.extend((0..part.bands.count).map(|band| part.rows(band)));
            self.parts.push(part);
            first_row += count;
        }
        self.scales.resize(first_row, 1.0);
    }

    /// Encodes the rows of `input`, of which part `i` of `layer` takes the next `counts[i]`.
    pub fn fill<S: Dot<W>, W: Weight>(
        &mut self,
        simd: S,
        pool: &mut ThreadPool,
        layer: &Packed,
        counts: &[usize],
        input: Input,
    ) {
        self.cut_into_bands::<S, W>(counts);
        self.rotated_rows.resize(pool.threads(), Vec::new());
        let blocks = layer.inputs.div_ceil(LANES);
        let inputs = Disjoint::new(self.inputs.view_mut::<[S::Input; LANES]>());
        let scales = Disjoint::new(&mut self.scales);
        pool.run_with(&mut self.rotated_rows, self.bands.len(), |band, rotated| {
            let rows = self.bands[band].clone();
            let height = rows.len();
            // SAFETY: each task has its own rows.
            let inputs = unsafe { inputs.part(rows.start * blocks, height * blocks) };
            // SAFETY: each task has its own rows.
            let scales = unsafe { scales.part(rows.start, height) };
            vectorised!(simd, {
                for (r, mut row) in rows.map(input).enumerate() {
                    if W::SCALED && layer.rotated {
                        row.clone_into(rotated);
                        hadamard(simd, &mut rotated.as_flattened_mut()[..layer.inputs]);
                        row = rotated;
                    }
                    let (scale, inverse) =
                        if W::SCALED { int8_scale(simd, row.as_flattened()) } else { (1.0, 1.0) };
                    scales[r] = scale;
                    for (block, lanes) in row.iter().enumerate() {
                        inputs[block * height + r] =
                            simd.encode(simd.mul(simd.load(lanes), simd.splat(inverse)));
                    }
                }
            });
        });
    }
}
