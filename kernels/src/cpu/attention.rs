//! Causal attention over the paged cache, with a running softmax and never a full score matrix.
//!
//! A task is one piece of a sequence and one key-value head. Its rows are every (token, query head)
//! that reads that head, so they share each load of keys and values. The context is taken in
//! *stretches* that start at fixed positions, and masked positions add exact zeros. A row's result
//! therefore does not depend on the piece it is in, or on the page size.

use std::f32::consts::LOG2_E;

use super::batch::{PIECE_TOKENS, Piece};
use super::cache::{self, Layout};
use super::disjoint::Disjoint;
use super::heads::{EMPTY_HEAD, Inputs, Projection};
use super::isa::{Dot, Simd, vectorised};
use super::memory::Memory;
use super::pool::Pool;
use super::prefetch::{Lookahead, prefetch_now};
use super::product::{Bands, MAX_ROWS, Operand, multiply, strips_per_pass};
use super::rows::Rows;
use super::softmax::Softmax;
use super::tile::{LANES, Lanes, Tile, Weight};
use crate::Result;

/// Runs of 16 tokens in a stretch.
const STRETCH_RUNS: usize = 16;

/// The pages of one cache group, with each thread's memory for attending over them.
pub struct Cache {
    pub(super) layout: Layout,
    pub(super) memory: Memory,
    scratch: Vec<Scratch>,
}

impl Cache {
    pub(super) fn new(layout: Layout, pages: usize, threads: usize) -> Result<Self> {
        let scratch = (0..threads).map(|_| Scratch::new(&layout)).collect::<Result<_>>()?;
        Ok(Self { layout, memory: Memory::new(pages.saturating_mul(layout.page_bytes()))?, scratch })
    }
}

struct Scratch {
    /// Encoded, in bands.
    queries: Memory,
    /// For each row, the weighted sum of the values so far.
    outputs: Memory,
    softmax: Vec<Softmax>,
    /// For one band: scores over a stretch, and later their product with its values.
    products: Memory,
    /// For one band: softmax weights over a stretch, encoded.
    weights: Memory,
}

impl Scratch {
    fn new(layout: &Layout) -> Result<Self> {
        let rows = PIECE_TOKENS * layout.shape.heads.query / layout.shape.heads.key_value;
        let vectors = |count: usize| Memory::new(count * size_of::<Lanes>());
        Ok(Self {
            queries: vectors(rows * layout.head_blocks)?,
            outputs: vectors(rows * layout.head_blocks)?,
            softmax: vec![Softmax::EMPTY; rows],
            products: vectors(MAX_ROWS * STRETCH_RUNS.max(layout.head_blocks))?,
            weights: vectors(MAX_ROWS * STRETCH_RUNS)?,
        })
    }
}

pub fn attention<S: Dot<W>, W: Weight>(
    simd: S,
    pool: &mut Pool,
    op: &Inputs,
    cache: &mut Cache,
    out: &mut Rows,
) {
    let (layout, heads) = (cache.layout, cache.layout.shape.heads);
    assert_eq!(op.qkv.width(), (heads.query + 2 * heads.key_value) * heads.dim);
    assert_eq!(out.width(), heads.query * heads.dim);
    assert!(op.batch.writes_are_disjoint(&layout.shape), "two sequences write to one page");
    let tasks = op.batch.pieces.len() * heads.key_value;
    let task = |index: usize| {
        let piece = &op.batch.pieces[index / heads.key_value];
        let pages = op.batch.pages(piece, layout.shape.group);
        Task { projection: Projection { op, heads }, layout, piece, pages, head: index % heads.key_value }
    };

    let tiles = Disjoint::new(cache.memory.view_mut::<Tile<W>>());
    pool.run(tasks, |index| vectorised!(simd, task(index).store(simd, &tiles, &task((index + 1) % tasks))));

    let tiles = cache.memory.view::<Tile<W>>();
    let stride = out.blocks() * LANES;
    let out = Disjoint::new(out.resize(op.qkv.len()).as_flattened_mut());
    pool.run_with(&mut cache.scratch, tasks, |index, scratch| {
        let (task, next) = (task(index), task((index + 1) % tasks));
        if op.wanted_only && !op.batch.wants_any(task.piece) {
            return;
        }
        vectorised!(simd, {
            task.prefetch_outputs(&out, stride);
            task.attend(simd, tiles, &next, scratch);
            task.write(simd, scratch, &out, stride);
        });
    });
}

/// Where one stretch of a head's cache lies. The next to be read is fetched while it is worked on.
struct Stretch<'a, W> {
    tiles: &'a [Tile<W>],
    position: usize,
    runs: [usize; STRETCH_RUNS],
    upcoming: Lookahead<STRETCH_RUNS>,
}

struct Task<'a> {
    projection: Projection<'a>,
    layout: Layout,
    piece: &'a Piece,
    pages: &'a [u32],
    /// The key-value head.
    head: usize,
}

impl Task<'_> {
    /// Query heads to a key-value head.
    fn sharers(&self) -> usize {
        self.projection.heads.query / self.projection.heads.key_value
    }

    fn rows(&self) -> usize {
        self.piece.positions.len() * self.sharers()
    }

    /// The batch row and query head of one of this task's rows.
    #[inline(always)]
    fn origin(&self, row: usize) -> (usize, usize) {
        (self.piece.first_row + row / self.sharers(), self.head * self.sharers() + row % self.sharers())
    }

    #[inline(always)]
    fn locate(&self, run: usize) -> usize {
        self.layout.locate(self.pages, self.projection.op.layer, self.head, run)
    }

    /// Where the runs of the stretch from run `first` on lie. Past the context, the last one repeats.
    #[inline(always)]
    fn locate_runs(&self, first: usize) -> [usize; STRETCH_RUNS] {
        let last = (self.piece.positions.end - 1) / LANES;
        std::array::from_fn(|run| self.locate(last.min(first + run)))
    }

    #[inline(always)]
    fn store<W: Weight>(&self, simd: impl Simd, tiles: &Disjoint<Tile<W>>, next: &Task) {
        let first = next.locate(next.piece.positions.start / LANES);
        let mut ahead =
            Lookahead::new([tiles.address(first)], self.layout.run_bytes(), self.piece.positions.len());
        let (mut key, mut value) = (EMPTY_HEAD, EMPTY_HEAD);
        for (row, position) in (self.piece.first_row..).zip(self.piece.positions.clone()) {
            ahead.step();
            let first = self.locate(position / LANES);
            // SAFETY: pieces of one sequence share no run, and `attention` has checked that no two
            // sequences write to one page.
            let run = unsafe { tiles.part(first, self.layout.run_tiles()) };
            let key = self.projection.key(simd, row, self.head, &mut key);
            cache::store(run, position % LANES, key, self.projection.value(row, self.head, &mut value));
        }
    }

    #[inline(always)]
    fn encode_queries<S: Dot<W>, W: Weight>(&self, simd: S, bands: Bands, scratch: &mut Scratch) {
        let (blocks, mut buffer) = (self.layout.head_blocks, EMPTY_HEAD);
        let queries = scratch.queries.view_mut::<[S::Input; LANES]>();
        for band in 0..bands.count {
            let rows = bands.rows(band);
            for (r, row) in rows.clone().enumerate() {
                let (row, head) = self.origin(row);
                for (block, lanes) in self.projection.query(simd, row, head, &mut buffer).iter().enumerate() {
                    queries[rows.start * blocks + block * rows.len() + r] = simd.encode(simd.load(lanes));
                }
            }
        }
    }

    /// `next` is the task that probably follows, whose first stretch is prefetched.
    #[inline(always)]
    fn attend<S: Dot<W>, W: Weight>(&self, simd: S, tiles: &[Tile<W>], next: &Task, scratch: &mut Scratch) {
        let bands = Bands::new::<S, W>(self.rows());
        self.encode_queries(simd, bands, scratch);
        scratch.outputs.view_mut()[..self.rows() * self.layout.head_blocks].fill([0.0_f32; LANES]);
        scratch.softmax[..self.rows()].fill(Softmax::EMPTY);

        let context_runs = self.piece.positions.end.div_ceil(LANES);
        let mut runs = self.locate_runs(0);
        for first_run in (0..context_runs).step_by(STRETCH_RUNS) {
            let after = first_run + STRETCH_RUNS;
            let upcoming = if after < context_runs { self.locate_runs(after) } else { next.locate_runs(0) };
            let starts = upcoming.map(|first| tiles.as_ptr().wrapping_add(first).addr());
            let tiles_read =
                bands.count * STRETCH_RUNS.min(context_runs - first_run) * self.layout.run_tiles();
            let steps = tiles_read.div_ceil(strips_per_pass::<S, W>(bands.rows(0).len()));
            let ahead = Lookahead::new(starts, self.layout.run_bytes(), steps);
            let mut stretch = Stretch { tiles, position: first_run * LANES, runs, upcoming: ahead };
            for band in 0..bands.count {
                self.attend_stretch(simd, &mut stretch, bands, band, scratch);
            }
            runs = upcoming;
        }
    }

    /// Adds one stretch to the rows of one band: scores, softmax weights, and weighted values.
    #[inline(always)]
    fn attend_stretch<S: Dot<W>, W: Weight>(
        &self,
        simd: S,
        stretch: &mut Stretch<W>,
        bands: Bands,
        band: usize,
        scratch: &mut Scratch,
    ) {
        let (rows, blocks) = (bands.rows(band), self.layout.head_blocks);
        let visible = |row: usize| {
            (self.piece.positions.start + row / self.sharers() + 1).saturating_sub(stretch.position)
        };
        let runs = visible(rows.end - 1).div_ceil(LANES).min(STRETCH_RUNS);
        if runs == 0 {
            return;
        }
        let key_tile = |run: usize, block: usize| stretch.runs[run % STRETCH_RUNS] + block;
        let value_tile = |run: usize, block: usize| key_tile(run, block) + blocks;
        let products = scratch.products.view_mut::<Lanes>();

        let keys = Operand {
            tiles: stretch.tiles,
            strips: runs,
            blocks,
            locate: key_tile,
            ahead: &mut stretch.upcoming,
        };
        multiply(simd, rows.len(), &scratch.queries.view()[rows.start * blocks..], keys, products);

        // Scores are in units of log 2, for `exp2`.
        let scale = LOG2_E / (self.projection.heads.dim as f32).sqrt();
        let weights = scratch.weights.view_mut::<[S::Input; LANES]>();
        for (r, (row, scores)) in rows.clone().zip(products.chunks_exact_mut(runs)).enumerate() {
            scratch.softmax[row].extend::<S, W>(
                simd,
                scale,
                scores,
                visible(row),
                #[inline(always)]
                |run, weight| weights[run * rows.len() + r] = simd.encode(weight),
            );
        }

        let values = Operand {
            tiles: stretch.tiles,
            strips: blocks,
            blocks: runs,
            locate: |block, run| value_tile(run, block),
            ahead: &mut stretch.upcoming,
        };
        multiply(simd, rows.len(), weights, values, products);

        let outputs = scratch.outputs.view_mut::<Lanes>();
        for (row, products) in rows.zip(products.chunks_exact(blocks)) {
            let correction = simd.splat(scratch.softmax[row].correction);
            for (output, product) in outputs[row * blocks..].iter_mut().zip(products) {
                *output = simd.lanes(simd.mul_add(simd.load(output), correction, simd.load(product)));
            }
        }
    }

    #[inline(always)]
    fn prefetch_outputs(&self, out: &Disjoint<f32>, stride: usize) {
        let width = self.sharers() * self.projection.heads.dim;
        for row in (self.piece.first_row..).take(self.piece.positions.len()) {
            prefetch_now(out.address(row * stride + self.head * width), width * size_of::<f32>());
        }
    }

    #[inline(always)]
    fn write(&self, simd: impl Simd, scratch: &Scratch, out: &Disjoint<f32>, stride: usize) {
        let dim = self.projection.heads.dim;
        let outputs = scratch.outputs.view::<Lanes>().chunks_exact(self.layout.head_blocks);
        for (row, output) in outputs.take(self.rows()).enumerate() {
            let inverse = simd.sum_lanes(simd.load(&scratch.softmax[row].total)).recip();
            let (row, head) = self.origin(row);
            // SAFETY: each (row, query head) belongs to one task.
            let out = unsafe { out.part(row * stride + head * dim, dim) };
            for (out, sum) in out.iter_mut().zip(output.as_flattened()) {
                *out = sum * inverse;
            }
        }
    }
}
