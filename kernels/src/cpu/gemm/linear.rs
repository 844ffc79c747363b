//! Linear layers. Threads share out *panels* of strips, and each runs every row through its panel
//! while that is in the cache, so weights are read from memory once whatever the batch size.
//!
//! A layer may be a stack of equal *parts*, such as experts, each with rows of its own. That is a grouped GEMM.

use super::microkernel::{
    IN_ORDER_ROWS, MAX_ROWS, MAX_STRIPS, Operand, multiply, multiply_in_order, strips_per_pass,
};
use super::pack::{Packed, Strip};
use super::staging::{Input, Part, Staging};
use crate::cpu::isa::math::swiglu;
use crate::cpu::isa::prefetch::{Prefetcher, prefetch_now};
use crate::cpu::isa::tile::{LANES, Lanes, Tile, Weight};
use crate::cpu::isa::{Dot, vectorised};
use crate::cpu::rows::Rows;
use crate::cpu::runtime::disjoint::Disjoint;
use crate::cpu::runtime::thread_pool::ThreadPool;

/// How far ahead a single band prefetches. On Zen 5, 8 KiB is 10% faster than 2.
const IN_ORDER_LEAD_BYTES: usize = 8 << 10;
/// The outputs of this many bands are still in the cache from the last layer.
const CACHED_BANDS: usize = 2;

/// Multiplies the next `counts[i]` rows of `input` by part `i` of `layer`.
pub fn linear<S: Dot<W>, W: Weight>(
    simd: S,
    pool: &mut ThreadPool,
    staging: &mut Staging,
    layer: &Packed,
    counts: &[usize],
    input: Input,
    out: &mut Rows,
) {
    assert_eq!(out.width() * counts.len(), layer.outputs);
    let strips_per_output = if layer.gated { 2 } else { 1 };
    assert_eq!(
        out.blocks() * strips_per_output * counts.len(),
        layer.strips.len(),
        "parts must be whole strips"
    );
    staging.fill(simd, pool, layer, counts, input);
    let blocks = layer.inputs.div_ceil(LANES);
    let out_blocks = out.blocks();
    let out = Disjoint::new(out.resize(staging.scales.len()));
    let inputs = staging.inputs.view::<[S::Input; LANES]>();
    let scales = &staging.scales;

    let part_strips = layer.strips.len() / counts.len();
    // A panel has at least two strips, to keep a gate strip with its up strip.
    let passes = staging.parts.iter().map(|part| strips_per_pass::<S, W>(part.rows(0).len()));
    let mut panel_strips = passes.fold(2, usize::max);
    let leaves_threads_idle = staging.parts.len() * part_strips.div_ceil(panel_strips) < pool.threads();
    if leaves_threads_idle && staging.parts.iter().all(is_read_in_order) {
        // A narrow layer, such as an MoE router in decode, is cut finer, since its passes take one strip anyway.
        panel_strips = strips_per_output;
    }
    let panels = part_strips.div_ceil(panel_strips);
    let tiles = layer.tiles.view::<Tile<W>>();
    pool.run(staging.parts.len() * panels, |task| {
        let part = &staging.parts[task / panels];
        let strip_in_part = task % panels * panel_strips;
        let first = part.index * part_strips + strip_in_part;
        let strips = &layer.strips[first..][..panel_strips.min(part_strips - strip_in_part)];
        let mut sums = [[0.0; LANES]; MAX_ROWS * MAX_STRIPS];
        let panel = &tiles[first * blocks..][..strips.len() * blocks];
        let height = part.rows(0).len();
        let in_order = is_read_in_order(part);
        let is_interleaved = S::INTERLEAVES_ONE_ROW && height == 1 && strips.len() == MAX_STRIPS;
        let mut ahead = if in_order {
            // One row is read fastest by the hardware's own prefetcher.
            let bytes = if height == 1 { 0 } else { size_of_val(panel) };
            Prefetcher::new([panel.as_ptr().addr() + IN_ORDER_LEAD_BYTES], bytes, panel.len())
        } else {
            // The bands share out the fetching of the next panel, so memory stays busy while this one is
            // multiplied again and again.
            let passes = part.bands.count * strips.len().div_ceil(strips_per_pass::<S, W>(height));
            Prefetcher::new([panel.as_ptr_range().end.addr()], size_of_val(panel), passes * blocks)
        };
        let column = strip_in_part / strips_per_output;
        let width = strips.len() / strips_per_output;
        for band in 0..part.bands.count {
            let rows = part.rows(band);
            if part.bands.count > CACHED_BANDS {
                // The outputs lie a row apart, in strides too long for the hardware to follow.
                for row in rows.clone() {
                    prefetch_now(out.address(row * out_blocks + column), width * size_of::<Lanes>());
                }
            }
            let inputs = &inputs[rows.start * blocks..];
            let locate = move |strip, block| strip * blocks + block;
            let operand = Operand { tiles: panel, strips: strips.len(), blocks, locate, ahead: &mut ahead };
            if in_order && !is_interleaved {
                multiply_in_order(simd, rows.len(), inputs, operand, &mut sums);
            } else {
                multiply(simd, rows.len(), inputs, operand, &mut sums);
            }

            vectorised!(simd, {
                for (row, sums) in rows.zip(sums.chunks_exact(strips.len())) {
                    // SAFETY: each task has its own columns of its part's rows.
                    let out = unsafe { out.part(row * out_blocks + column, width) };
                    for (n, out) in out.iter_mut().enumerate() {
                        let n = n * strips_per_output;
                        let mut value = finish(simd, &sums[n], &strips[n], scales[row]);
                        if layer.gated {
                            let up = finish(simd, &sums[n + 1], &strips[n + 1], scales[row]);
                            value = swiglu(simd, value, up, layer.swiglu_limit);
                        }
                        *out = simd.lanes(value);
                    }
                }
            });
        }
    });
}

/// Returns whether a part has so few rows that its weights are best read as one stream, a strip at a time.
fn is_read_in_order(part: &Part) -> bool {
    part.bands.count == 1 && part.rows(0).len() <= IN_ORDER_ROWS
}

/// Dequantizes one strip's sums, and adds its bias.
#[inline(always)]
fn finish<S: Dot<W>, W: Weight>(simd: S, sum: &Lanes, strip: &Strip, input_scale: f32) -> S::Vector {
    let sum = simd.decode(simd.load(sum), &strip.weight_sums);
    let bias = simd.load(&strip.bias);
    if W::SCALED {
        simd.mul_add(sum, simd.mul(simd.load(&strip.scales), simd.splat(input_scale)), bias)
    } else {
        simd.add(sum, bias)
    }
}
