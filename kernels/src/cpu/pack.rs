//! Weights in tiles, packed once at load and converted to their precision on the way.

use std::io;
use std::sync::OnceLock;

use super::disjoint::Disjoint;
use super::isa::{Simd, vectorised};
use super::math::int8_scale;
use super::memory::Memory;
use super::mix::mix;
use super::pool::Pool;
use super::tile::{LANES, Lanes, Tile, Weight, set_column, with_weight};
use crate::{Matrix, Precision, Result};

/// How the rows of several matrices become the columns of one layer.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Stacked(&'a [Matrix]),
    /// Strips alternate between gate and up, so a pass ends with both halves of a product at hand.
    Gated(&'a Matrix, &'a Matrix),
}

impl Source<'_> {
    /// If so, its integers are kept as they are. That includes what DeepSeek quantizes as it is read.
    fn is_quantized(self) -> bool {
        match self {
            Self::Stacked(parts) => parts.iter().any(|part| part.scales.is_some()),
            Self::Gated(gate, up) => gate.scales.is_some() || up.scales.is_some(),
        }
    }
}

/// What turns the sums of one strip into outputs.
#[derive(Clone, Copy, Default)]
pub struct Strip {
    pub scales: Lanes,
    pub bias: Lanes,
    pub weight_sums: [i32; LANES],
}

pub struct Packed {
    pub(super) precision: Precision,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    pub(super) gated: bool,
    /// Weights that are quantized here are [`mix`]ed first, and their inputs must be too.
    pub(super) mixed: bool,
    pub(super) strips: Vec<Strip>,
    /// Strip after strip. Padding is zero.
    pub(super) tiles: Memory,
}

impl Packed {
    pub(super) fn new(
        simd: impl Simd,
        pool: &mut Pool,
        source: Source,
        precision: Precision,
    ) -> Result<Self> {
        let (inputs, outputs, gated) = match source {
            Source::Stacked(parts) => (parts[0].columns, parts.iter().map(|part| part.rows).sum(), false),
            Source::Gated(gate, _) => (gate.columns, gate.rows, true),
        };
        let mixed = precision == Precision::Int8 && !source.is_quantized();
        let blocks = inputs.div_ceil(LANES);
        let mut strips = vec![Strip::default(); outputs.div_ceil(LANES) * if gated { 2 } else { 1 }];
        let mut tiles = Memory::new(strips.len() * blocks * LANES * LANES * precision.bytes())?;

        let failure = OnceLock::new();
        with_weight!(precision, W => {
            let mut readers: Vec<Reader<W>> = (0..pool.threads()).map(|_| Reader::new(inputs, mixed)).collect();
            let count = strips.len();
            let (strips, tiles) = (Disjoint::new(&mut strips), Disjoint::new(tiles.view_mut()));
            pool.run_with(&mut readers, count, |index, reader| {
                // SAFETY: each task has its own strip.
                let (strip, tiles) = unsafe { (&mut strips.part(index, 1)[0], tiles.part(index * blocks, blocks)) };
                if let Err(error) = vectorised!(simd, reader.pack(simd, source, index, strip, tiles)) {
                    failure.get_or_init(|| error);
                }
            });
        });
        match failure.into_inner() {
            Some(error) => Err(error.into()),
            None => Ok(Self { precision, inputs, outputs, gated, mixed, strips, tiles }),
        }
    }

    /// Decodes the weights of one output column, which is how a token's embedding is looked up.
    pub(super) fn column(&self, simd: impl Simd, column: usize, out: &mut [Lanes]) {
        let (strip, lane) = (column / LANES, column % LANES);
        let scale = self.strips[strip].scales[lane];
        with_weight!(self.precision, W => {
            let tiles = &self.tiles.view::<Tile<W>>()[strip * out.len()..];
            for (lanes, tile) in out.iter_mut().zip(tiles) {
                *lanes = std::array::from_fn(|depth| Weight::to_f32(tile[W::index(lane, depth)]) * scale);
            }
        });
        if self.mixed {
            vectorised!(simd, mix(simd, &mut out.as_flattened_mut()[..self.inputs]));
        }
    }
}

/// One thread's buffers for the 16 rows of a strip.
struct Reader<W> {
    floats: Vec<f32>,
    weights: Vec<W>,
    mixed: bool,
}

impl<W: Weight> Reader<W> {
    fn new(inputs: usize, mixed: bool) -> Self {
        Self { floats: vec![0.0; LANES * inputs], weights: vec![W::zeroed(); LANES * inputs], mixed }
    }

    #[inline(always)]
    fn pack(
        &mut self,
        simd: impl Simd,
        source: Source,
        index: usize,
        strip: &mut Strip,
        tiles: &mut [Tile<W>],
    ) -> io::Result<()> {
        let (parts, mut row) = match source {
            Source::Stacked(parts) => (parts, index * LANES),
            Source::Gated(gate, up) => (std::slice::from_ref([gate, up][index % 2]), index / 2 * LANES),
        };
        let mut lane = 0;
        for part in parts {
            let count = part.rows.saturating_sub(row).min(LANES - lane);
            if count > 0 {
                self.read(simd, part, row, &mut strip.scales[lane..][..count])?;
                for (offset, weights) in self.weights.chunks_exact(part.columns).take(count).enumerate() {
                    strip.bias[lane] = part.bias.as_ref().map_or(0.0, |bias| bias[row + offset]);
                    if W::SCALED {
                        let integers: &[i8] = bytemuck::cast_slice(weights);
                        strip.weight_sums[lane] = integers.iter().map(|&weight| i32::from(weight)).sum();
                    }
                    let (whole, rest) = weights.as_chunks();
                    for (tile, values) in tiles.iter_mut().zip(whole) {
                        set_column(tile, lane, values);
                    }
                    for (depth, &value) in rest.iter().enumerate() {
                        tiles[whole.len()][W::index(lane, depth)] = value;
                    }
                    lane += 1;
                }
            }
            row = row.saturating_sub(part.rows);
        }
        Ok(())
    }

    /// Fills `self.weights` with a row for each of `scales`, from row `first` on.
    #[inline(always)]
    fn read(&mut self, simd: impl Simd, matrix: &Matrix, first: usize, scales: &mut [f32]) -> io::Result<()> {
        let len = scales.len() * matrix.columns;
        let (floats, weights) = (&mut self.floats[..len], &mut self.weights[..len]);
        scales.fill(1.0);
        if matrix.element == W::ELEMENT && matrix.scales.is_some() == W::SCALED {
            if let Some(stored) = &matrix.scales {
                scales.copy_from_slice(&stored[first..][..scales.len()]);
            }
            let offset = first * matrix.columns * size_of::<W>();
            return matrix.storage.read(offset, bytemuck::cast_slice_mut(weights));
        }

        matrix.read_floats(first, floats)?;
        let rows = floats.chunks_exact_mut(matrix.columns).zip(weights.chunks_exact_mut(matrix.columns));
        for ((floats, weights), scale) in rows.zip(scales) {
            if self.mixed {
                mix(simd, floats);
            }
            let mut inverse = 1.0;
            if W::SCALED {
                (*scale, inverse) = int8_scale(simd, floats);
            }
            for (weight, value) in weights.iter_mut().zip(&*floats) {
                *weight = W::from_f32(value * inverse);
            }
        }
        Ok(())
    }
}
