//! Linear layers. Threads share out *panels* of strips, and each runs every row through its panel
//! while that is in the cache, so weights are read from memory once whatever the batch size.
//!
//! A layer may be a stack of equal *parts*, such as experts, each with rows of its own.

use std::ops::Range;

use super::disjoint::Disjoint;
use super::isa::{Dot, vectorised};
use super::math::{int8_scale, silu};
use super::memory::Memory;
use super::pack::{Packed, Strip};
use super::pool::Pool;
use super::product::{Bands, MAX_ROWS, MAX_STRIPS, Operand, multiply, strips_per_pass};
use super::rows::Rows;
use super::tile::{LANES, Lanes, Tile, Weight};
use crate::Result;

/// Gives the rows of a layer's input by number.
pub type Input<'a> = &'a (dyn Fn(usize) -> &'a [Lanes] + Sync);

/// The input of the running layer, encoded and in bands.
pub struct Staging {
    inputs: Memory,
    scales: Vec<f32>,
    /// The parts that have rows.
    parts: Vec<Part>,
    /// The rows of every band of those.
    bands: Vec<Range<usize>>,
}

struct Part {
    index: usize,
    first_row: usize,
    bands: Bands,
}

impl Part {
    #[inline(always)]
    fn rows(&self, band: usize) -> Range<usize> {
        let rows = self.bands.rows(band);
        self.first_row + rows.start..self.first_row + rows.end
    }
}

impl Staging {
    pub fn new(bytes: usize) -> Result<Self> {
        Ok(Self { inputs: Memory::new(bytes)?, scales: Vec::new(), parts: Vec::new(), bands: Vec::new() })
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

    fn fill<S: Dot<W>, W: Weight>(&mut self, simd: S, pool: &mut Pool, blocks: usize, input: Input) {
        let inputs = Disjoint::new(self.inputs.view_mut::<[S::Input; LANES]>());
        let scales = Disjoint::new(&mut self.scales);
        pool.run(self.bands.len(), |band| {
            let rows = self.bands[band].clone();
            let height = rows.len();
            // SAFETY: each task has its own rows.
            let (inputs, scales) = unsafe {
                (inputs.part(rows.start * blocks, height * blocks), scales.part(rows.start, height))
            };
            vectorised!(simd, {
                for (r, row) in rows.map(input).enumerate() {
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

/// Part `i` of `layer` takes the next `counts[i]` rows of `input`.
pub fn linear<S: Dot<W>, W: Weight>(
    simd: S,
    pool: &mut Pool,
    staging: &mut Staging,
    layer: &Packed,
    counts: &[usize],
    input: Input,
    out: &mut Rows,
) {
    assert_eq!(out.width() * counts.len(), layer.outputs);
    assert!(counts.len() == 1 || out.width().is_multiple_of(LANES), "parts must be whole strips");
    staging.cut::<S, W>(counts);
    let (blocks, out_blocks) = (layer.inputs.div_ceil(LANES), out.blocks());
    staging.fill(simd, pool, blocks, input);
    let out = Disjoint::new(out.resize(staging.scales.len()));
    let (inputs, scales) = (staging.inputs.view::<[S::Input; LANES]>(), &staging.scales);

    // At least two, to keep a gate strip with its up strip.
    let passes = staging.parts.iter().map(|part| strips_per_pass::<S, W>(part.rows(0).len()));
    let panel_strips = passes.fold(2, usize::max);
    let part_strips = layer.strips.len() / counts.len();
    let panels = part_strips.div_ceil(panel_strips);
    let tiles = layer.tiles.view::<Tile<W>>();
    pool.run(staging.parts.len() * panels, |task| {
        let (part, within) = (&staging.parts[task / panels], task % panels * panel_strips);
        let first = part.index * part_strips + within;
        let strips = &layer.strips[first..][..panel_strips.min(part_strips - within)];
        let mut sums = [[0.0; LANES]; MAX_ROWS * MAX_STRIPS];
        for band in 0..part.bands.count {
            let rows = part.rows(band);
            let operand = Operand {
                tiles: &tiles[first * blocks..],
                strips: strips.len(),
                blocks,
                locate: move |strip, block| strip * blocks + block,
                upcoming: move |strip, block| (strip + panel_strips) * blocks + block,
                prefetch_lines: part.bands.prefetch_share::<W>(band),
            };
            multiply(simd, rows.len(), &inputs[rows.start * blocks..], &operand, &mut sums);

            vectorised!(simd, {
                for (row, sums) in rows.zip(sums.chunks_exact(strips.len())) {
                    let per_output = if layer.gated { 2 } else { 1 };
                    let start = row * out_blocks + within / per_output;
                    // SAFETY: each task has its own columns of its part's rows.
                    let out = unsafe { out.part(start, strips.len() / per_output) };
                    for (n, out) in out.iter_mut().enumerate() {
                        let n = n * per_output;
                        let mut value = finish(simd, &sums[n], &strips[n], scales[row]);
                        if layer.gated {
                            value = simd.mul(
                                silu(simd, value),
                                finish(simd, &sums[n + 1], &strips[n + 1], scales[row]),
                            );
                        }
                        *out = simd.lanes(value);
                    }
                }
            });
        }
    });
}

#[inline(always)]
fn finish<S: Dot<W>, W: Weight>(simd: S, sum: &Lanes, strip: &Strip, input_scale: f32) -> S::Vector {
    let (sum, bias) = (simd.decode(simd.load(sum), &strip.weight_sums), simd.load(&strip.bias));
    if W::SCALED {
        simd.mul_add(sum, simd.mul(simd.load(&strip.scales), simd.splat(input_scale)), bias)
    } else {
        simd.add(sum, bias)
    }
}
