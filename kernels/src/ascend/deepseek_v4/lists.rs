//! What the host works out for each step: where rows are read and written, and at which angles.
//!
//! A list's length depends only on the step's shape, so one with an item for each block that ends in the step
//! is padded. Padding writes to a page that nothing reads, and reads from one that nothing writes.

use std::collections::HashMap;
use std::iter::repeat_n;
use std::rc::Rc;

use super::paging::{FUSED_PAGE_ROWS, Paging};
use crate::ascend::Ascend;
use crate::ascend::cann::{Dtype, Tensor};
use crate::ascend::runtime::{Batch, Input, StepShape};
use crate::ops::deepseek_v4::{CSA_RATIO, HCA_RATIO, Shape};
use crate::ops::device::Span;

/// The lists that a step can carry. A *slot* is a row's number within a store.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum StepList {
    /// The row after each span's last. `RowBounds` has a 0 before those.
    RowEnds,
    RowBounds,
    /// Each span's first position, counted from its [`origin`].
    Starts,
    /// The position after each span's last.
    Ends,
    /// Each row's place in its block.
    Offsets {
        ratio: usize,
    },
    /// The last block that is complete at each row, or -1, in `f32`.
    LastBlock {
        ratio: usize,
    },
    /// The cosines, sines and negated sines where each block starts, as `[3, blocks, rotated]` in `f32`.
    Angles {
        has_entries: bool,
        ratio: usize,
    },
    /// The slot that each block is written to.
    Written(Paging),
    /// The slots that each row sees, newest first, as `[rows, window]`.
    Window(Paging),
    /// Each block's values and scores, counted in widths of an entry, as `[2, blocks, candidates]`.
    Candidates {
        state: Paging,
        ratio: usize,
    },
    /// The page table, `[spans, pages]`.
    Table(Paging),
    /// The page table from each span's [`origin`] on, for the fused compressor, which writes nothing to page 0.
    StateTable(Paging),
    /// The slots of each span's rows up to the `max_seq_len`, to be gathered into pages of [`FUSED_PAGE_ROWS`].
    Repaged(Paging),
    /// The `[spans, pages]` table of the pages that `Repaged` gathers.
    RepagedTable(Paging),
}

/// The lists that every step carries. Layers share them.
pub struct StepLists {
    shape: Rc<Shape>,
    inputs: HashMap<StepList, Input>,
}

impl StepLists {
    pub fn new(shape: &Shape) -> Self {
        Self { shape: Rc::new(shape.clone()), inputs: HashMap::new() }
    }

    pub fn add(&mut self, device: &mut Ascend, lists: impl IntoIterator<Item = StepList>) {
        for list in lists {
            let shape = Rc::clone(&self.shape);
            self.inputs
                .entry(list)
                .or_insert_with(|| device.add_input(move |step, out| list.fill(&shape, step, out)));
        }
    }

    pub fn get(&self, batch: &Batch, list: StepList) -> Tensor {
        let flat = batch.input(self.inputs[&list]);
        let len = flat.elements();
        let spans = batch.sequence_lengths.len();
        match list {
            StepList::LastBlock { .. } => flat.piece(0, Dtype::F32, &[len]),
            StepList::Angles { .. } => {
                let rotated = self.shape.rotated();
                flat.piece(0, Dtype::F32, &[3, len / 3 / rotated, rotated])
            }
            StepList::Window(_) => flat.reshape(&[batch.rows(), self.shape.window]),
            StepList::Table(_) | StepList::StateTable(_) | StepList::RepagedTable(_) => {
                flat.reshape(&[spans, len / spans])
            }
            _ => flat,
        }
    }
}

fn end(span: &Span) -> usize {
    span.position + span.tokens.len()
}

/// Returns where the fused compressor is told that a sequence starts, so that its table need not grow.
/// That position is on a boundary of both kinds of block, and before all the state that the span reads.
fn origin(span: &Span) -> usize {
    span.position.saturating_sub(CSA_RATIO) / HCA_RATIO * HCA_RATIO
}

/// Returns the span and number of each block that ends in the step, then `None` up to the most that there could be.
fn blocks<'a>(step: &'a StepShape, ratio: usize) -> impl Iterator<Item = Option<(&'a Span<'a>, usize)>> {
    let rows: usize = step.spans.iter().map(|span| span.tokens.len()).sum();
    let ending = move |span: &'a Span| {
        (span.position / ratio..end(span) / ratio).map(move |block| Some((span, block)))
    };
    step.spans
        .iter()
        .flat_map(ending)
        .chain(std::iter::repeat(None))
        .take(rows.min(rows / ratio + step.spans.len()))
}

impl StepList {
    fn fill(self, shape: &Shape, step: &StepShape, out: &mut Vec<i32>) {
        let spans = step.spans.iter();
        let repaged = |paging: Paging| (step.max_seq_len / paging.ratio).max(1).div_ceil(FUSED_PAGE_ROWS);
        match self {
            Self::RowEnds | Self::RowBounds => {
                out.extend((self == Self::RowBounds).then_some(0));
                out.extend(spans.scan(0, |rows, span| {
                    *rows += span.tokens.len() as i32;
                    Some(*rows)
                }));
            }
            Self::Starts => out.extend(spans.map(|span| (span.position - origin(span)) as i32)),
            Self::Ends => out.extend(spans.map(|span| end(span) as i32)),
            Self::Offsets { ratio } => out.extend(step.rows().map(|(_, position)| (position % ratio) as i32)),
            Self::LastBlock { ratio } => {
                out.extend(step.rows().map(|(_, position)| bits(((position + 1) / ratio) as f32 - 1.0)));
            }
            Self::Angles { has_entries, ratio } => {
                let rotary = if has_entries { &shape.entry_rotary } else { &shape.window_rotary };
                angles(&rotary.frequencies, step, ratio, out);
            }
            Self::Written(paging) => {
                let slot = |block: Option<_>| block.and_then(|(span, block)| paging.slot(span, block));
                out.extend(blocks(step, paging.ratio).map(|block| slot(block).unwrap_or(Paging::DISCARDED)));
            }
            Self::Window(paging) => {
                for (span, position) in step.rows() {
                    let slot = |back| paging.slot(span, position.checked_sub(back)?);
                    out.extend((0..shape.window).map(|back| slot(back).unwrap_or(paging.zero_slot())));
                }
            }
            Self::Candidates { state, ratio } => candidates(step, state, ratio, out),
            Self::Table(paging) => {
                let pages = 0..step.max_seq_len.div_ceil(paging.page_rows * paging.ratio);
                spans.for_each(|span| {
                    out.extend(pages.clone().map(|page| paging.page(span, page).unwrap_or(Paging::ZEROS)))
                });
            }
            Self::StateTable(paging) => {
                let longest = spans.clone().map(|span| span.tokens.len()).max().unwrap_or(0);
                for span in spans {
                    let pages = (origin(span) / paging.page_rows..)
                        .take((HCA_RATIO + CSA_RATIO + longest).div_ceil(paging.page_rows));
                    out.extend(pages.map(|page| paging.page(span, page).unwrap_or(Paging::DISCARDED)));
                }
            }
            Self::Repaged(paging) => {
                for span in spans {
                    let slot = |row| paging.slot(span, row).filter(|_| row < end(span) / paging.ratio);
                    out.extend(
                        (0..repaged(paging) * FUSED_PAGE_ROWS)
                            .map(|row| slot(row).unwrap_or(paging.zero_slot())),
                    );
                }
            }
            Self::RepagedTable(paging) => out.extend(0..(spans.len() * repaged(paging)) as i32),
        }
    }
}

fn bits(value: f32) -> i32 {
    value.to_bits().cast_signed()
}

/// Both channels of a pair have its angle.
fn angles(frequencies: &[f32], step: &StepShape, ratio: usize, out: &mut Vec<i32>) {
    let positions = blocks(step, ratio).map(|block| block.map_or(0, |(_, block)| block * ratio) as f32);
    let rope_angles =
        |position: f32| frequencies.iter().map(move |frequency| (position * frequency).sin_cos());
    let rope_angles: Vec<_> = positions.flat_map(rope_angles).collect();
    out.extend(rope_angles.iter().flat_map(|&(_, cos)| [bits(cos); 2]));
    out.extend(rope_angles.iter().flat_map(|&(sin, _)| [bits(sin); 2]));
    out.extend(rope_angles.iter().flat_map(|&(sin, _)| [bits(-sin); 2]));
}

/// Overlapping blocks take the first halves of the block before, and the second halves of their own. The
/// first block has none before it and takes its own twice, which leaves the softmax's mean as it is.
fn candidates(step: &StepShape, state: Paging, ratio: usize, out: &mut Vec<i32>) {
    let halves = if ratio == CSA_RATIO { 2 } else { 1 };
    for part in [0, halves] {
        for block in blocks(step, ratio) {
            let Some((span, block)) = block else {
                out.extend(repeat_n(state.zero_slot() * 2 * halves, halves as usize * ratio));
                continue;
            };
            for half in 0..halves {
                let (block, half) =
                    if half + 1 < halves && block > 0 { (block - 1, 0) } else { (block, halves - 1) };
                let slots = (block * ratio..)
                    .take(ratio)
                    .map(|row| state.slot(span, row).unwrap_or(state.zero_slot()));
                out.extend(slots.map(|slot| slot * 2 * halves + part + half));
            }
        }
    }
}
