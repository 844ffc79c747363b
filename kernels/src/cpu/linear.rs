//! Linear layers. Threads share out *panels* of strips, and each runs every row through its panel
//! while that is in the cache, so weights are read from memory once whatever the batch size.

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

/// The input of the running layer, encoded and in bands.
pub struct Staging {
    inputs: Memory,
    scales: Vec<f32>,
}

impl Staging {
    pub fn new(bytes: usize) -> Result<Self> {
        Ok(Self { inputs: Memory::new(bytes)?, scales: Vec::new() })
    }

    pub fn bytes(&self) -> usize {
        self.inputs.bytes()
    }

    fn fill<S: Dot<W>, W: Weight>(&mut self, simd: S, pool: &mut Pool, input: &Rows, bands: Bands) {
        let blocks = input.blocks();
        self.scales.resize(input.len(), 1.0);
        let inputs = Disjoint::new(self.inputs.view_mut::<[S::Input; LANES]>());
        let scales = Disjoint::new(&mut self.scales);
        pool.run(bands.count, |band| {
            let rows = bands.rows(band);
            let height = rows.len();
            // SAFETY: each task has its own rows.
            let (inputs, scales) = unsafe {
                (inputs.part(rows.start * blocks, height * blocks), scales.part(rows.start, height))
            };
            vectorised!(simd, {
                for (r, row) in rows.enumerate() {
                    let (scale, inverse) =
                        if W::SCALED { int8_scale(simd, input.values(row)) } else { (1.0, 1.0) };
                    scales[r] = scale;
                    for (block, lanes) in input.row(row).iter().enumerate() {
                        inputs[block * height + r] =
                            simd.encode(simd.mul(simd.load(lanes), simd.splat(inverse)));
                    }
                }
            });
        });
    }
}

pub fn linear<S: Dot<W>, W: Weight>(
    simd: S,
    pool: &mut Pool,
    staging: &mut Staging,
    layer: &Packed,
    input: &Rows,
    out: &mut Rows,
) {
    assert_eq!((input.width(), out.width()), (layer.inputs, layer.outputs));
    let (blocks, out_blocks) = (input.blocks(), out.blocks());
    let out = Disjoint::new(out.resize(input.len()));
    if input.len() == 0 {
        return;
    }
    let bands = Bands::new::<S, W>(input.len());
    staging.fill(simd, pool, input, bands);
    let (inputs, scales) = (staging.inputs.view::<[S::Input; LANES]>(), &staging.scales);

    // At least two, to keep a gate strip with its up strip.
    let panel_strips = strips_per_pass::<S, W>(bands.rows(0).len()).max(2);
    let tiles = layer.tiles.view::<Tile<W>>();
    pool.run(layer.strips.len().div_ceil(panel_strips), |panel| {
        let first = panel * panel_strips;
        let strips = &layer.strips[first..layer.strips.len().min(first + panel_strips)];
        let mut sums = [[0.0; LANES]; MAX_ROWS * MAX_STRIPS];
        for band in 0..bands.count {
            let rows = bands.rows(band);
            let operand = Operand {
                tiles: &tiles[first * blocks..],
                strips: strips.len(),
                blocks,
                locate: move |strip, block| strip * blocks + block,
                upcoming: move |strip, block| (strip + panel_strips) * blocks + block,
                prefetch_lines: bands.prefetch_share::<W>(band),
            };
            multiply(simd, rows.len(), &inputs[rows.start * blocks..], &operand, &mut sums);

            vectorised!(simd, {
                for (row, sums) in rows.zip(sums.chunks_exact(strips.len())) {
                    let per_output = if layer.gated { 2 } else { 1 };
                    let start = row * out_blocks + first / per_output;
                    // SAFETY: each task has its own columns.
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
