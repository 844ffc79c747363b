//! How the stock attention and indexer cut a batch, so that their memory is bounded, and what they mask.

use std::ops::Range;

use super::Pass;
use super::lists::StepList;
use crate::Result;
use crate::ascend::cann::{Dtype, Scalar, Tensor};

/// A tile takes no more than this, unless a single row does.
const TILE_BYTES: usize = 128 << 20;
/// This is added to a score for each place that its column is past the last one that its row may see.
const MASK_PENALTY: f32 = -1e30;

/// Whole spans of one length, or a part of one span.
pub struct Tile {
    pub spans: Range<usize>,
    pub rows: Range<usize>,
    /// No row has a position from `max_seq_len` on. In a captured step that is the same for all batches.
    pub max_seq_len: usize,
}

/// The temporaries of a tile, in bytes.
pub struct TileCost {
    pub span: usize,
    pub row: usize,
}

impl Pass<'_> {
    /// Cuts the batch into tiles. `cost` says what a tile of a given `max_seq_len` takes.
    pub(super) fn tiles(&self, cost: impl Fn(usize) -> TileCost) -> Result<Vec<Tile>> {
        // The most that any tile can take is taken at every step, so that the worst-case step measures it.
        let TileCost { span, row } = cost(self.work.capacity.sequence_tokens);
        let rows = self.work.capacity.step_tokens;
        self.stream.temp(Dtype::I8, &[((span + row) * rows).min(TILE_BYTES).max(span + row)])?;

        let batch = self.batch;
        let mut tiles = Vec::<Tile>::new();
        let mut start = 0;
        for (index, (&end, &context)) in batch.row_ends.iter().zip(&batch.sequence_lengths).enumerate() {
            let end = end as usize;
            let len = end - start;
            let reach_at =
                |row| if batch.bucket.is_some() { batch.max_seq_len } else { context as usize - (end - row) };
            let joins = |last: &&mut Tile| {
                let TileCost { span, row } = cost(last.max_seq_len.max(reach_at(end)));
                let is_whole = last.rows.start
                    == last.spans.start.checked_sub(1).map_or(0, |span| batch.row_ends[span] as usize);
                is_whole
                    && last.rows.len() == last.spans.len() * len
                    && (last.spans.len() + 1) * (span + len * row) <= TILE_BYTES
            };
            if let Some(last) = tiles.last_mut().filter(joins) {
                last.spans.end = index + 1;
                last.rows.end = end;
                last.max_seq_len = last.max_seq_len.max(reach_at(end));
            } else {
                let TileCost { span, row } = cost(reach_at(end));
                let height = (TILE_BYTES.saturating_sub(span) / row.max(1)).max(1);
                let parts = (start..end).step_by(height).map(|first| first..end.min(first + height));
                tiles.extend(parts.map(|rows| Tile {
                    spans: index..index + 1,
                    max_seq_len: reach_at(rows.end),
                    rows,
                }));
            }
            start = end;
        }
        Ok(tiles)
    }

    /// Copies `scores` to `out`, masking the columns past each row's last block. Both are `[rows, any, columns]`.
    pub(super) fn mask_scores(&self, tile: &Tile, ratio: usize, scores: &Tensor, out: &Tensor) -> Result<()> {
        let rows = tile.rows.len();
        let columns = scores.shape()[2];
        let last =
            self.list(StepList::LastBlock { ratio }).narrow(0, tile.rows.clone()).reshape(&[rows, 1, 1]);
        let past = self.stream.temp(Dtype::F32, &[rows, 1, columns])?;
        self.stream.add(&self.work.arange.front(&[1, 1, columns]), &last, Scalar(-1.0), &past)?;
        self.stream.relu(&past, &past)?;
        self.stream.add(scores, &past, Scalar(MASK_PENALTY), out)
    }
}
