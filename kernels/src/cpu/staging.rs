//! A linear layer's input, encoded for the multipliers and in the order in which they read it.

use std::ops::Range;

use super::disjoint::Disjoint;
use super::isa::{Dot, vectorised};
use super::math::int8_scale;
use super::memory::Memory;
use super::mix::mix;
use super::pack::Packed;
use super::pool::Pool;
use super::product::Bands;
use super::tile::{LANES, Lanes, Weight};
use crate::Result;

/// Gives the rows of a layer's input by number.
pub type Input<'a> = &'a (dyn Fn(usize) -> &'a [Lanes] + Sync);

pub struct Staging {
    /// In bands.
    pub inputs: Memory,
    pub scales: Vec<f32>,
    /// The parts that have rows.
    pub parts: Vec<Part>,
    /// The rows of every band of those.
    bands: Vec<Range<usize>>,
    /// For each thread, the row that it is mixing.
    mixing: Vec<Vec<Lanes>>,
}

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
            mixing: Vec::new(),
        })
    }

    pub fn bytes(&self) -> usize {
        self.inputs.bytes()
    }

    fn cut<S: Dot<W>, W: Weight>(&mut self, counts: &[usize]) {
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

    /// Part `i` of `layer` takes the next `counts[i]` rows of `input`.
    pub fn fill<S: Dot<W>, W: Weight>(
        &mut self,
        simd: S,
        pool: &mut Pool,
        layer: &Packed,
        counts: &[usize],
        input: Input,
    ) {
        self.cut::<S, W>(counts);
        self.mixing.resize(pool.threads(), Vec::new());
        let blocks = layer.inputs.div_ceil(LANES);
        let inputs = Disjoint::new(self.inputs.view_mut::<[S::Input; LANES]>());
        let scales = Disjoint::new(&mut self.scales);
        pool.run_with(&mut self.mixing, self.bands.len(), |band, mixing| {
            let rows = self.bands[band].clone();
            let height = rows.len();
            // SAFETY: each task has its own rows.
            let (inputs, scales) = unsafe {
                (inputs.part(rows.start * blocks, height * blocks), scales.part(rows.start, height))
            };
            vectorised!(simd, {
                for (r, mut row) in rows.map(input).enumerate() {
                    if W::SCALED && layer.mixed {
                        row.clone_into(mixing);
                        mix(simd, &mut mixing.as_flattened_mut()[..layer.inputs]);
                        row = mixing;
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
