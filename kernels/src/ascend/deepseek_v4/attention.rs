//! Attention over a token's window and entries, in one softmax with a sink for each head.
//!
//! With stock operators, the rows that a tile sees are gathered and multiplied in `f32`.

use std::ops::Range;

use super::lists::StepList;
use super::store::Store;
use super::tiles::{Tile, TileCost};
use super::{Pass, fused_attention};
use crate::Result;
use crate::ascend::Ascend;
use crate::ascend::cann::{Dtype, Scalar, Tensor};
use crate::ops::deepseek_v4::{Attend, CSA_RATIO};

/// A gathered value is there in BF16 and in `f32`.
pub const GATHERED_BYTES: usize = 6;

pub fn attend(pass: Pass, op: &Attend<Ascend>, out: &Tensor) -> Result<()> {
    let stream = pass.stream;
    let heads = pass.shape.heads;
    let dim = pass.shape.head_dim;
    let [angles, inverse_angles] = pass.rope_angles(op.entries.is_some(), 1);
    pass.rotate(&op.latent.tensor(), dim, &angles)?;
    op.window.write(pass, &op.latent.tensor())?;

    let out = out.split(1, &[heads, dim]);
    let queries = stream.temp_like(&out)?;
    pass.work.head_norm.apply(stream, &op.queries.tensor().split(1, &[heads, dim]), &queries)?;
    pass.rotate(&queries, dim, &angles)?;
    if pass.work.is_fused {
        fused_attention::attend(pass, op, &queries, &out)?;
    } else {
        for tile in pass.tiles(|max_seq_len| cost(pass, op.entries, max_seq_len))? {
            let [queries, out] = [&queries, &out].map(|all| all.narrow(0, tile.rows.clone()));
            attend_tile(pass, op, &tile, &queries, &out)?;
        }
    }
    pass.rotate(&out, dim, &inverse_angles)
}

/// Returns whether some row below `max_seq_len` may see more entries than the indexer keeps.
pub fn exceeds_index_top(pass: Pass, ratio: usize, max_seq_len: usize) -> bool {
    ratio == CSA_RATIO && max_seq_len / ratio > pass.shape.index_top
}

fn cost(pass: Pass, entries: Option<&Store>, max_seq_len: usize) -> TileCost {
    let shape = pass.shape;
    let ratio = entries.map_or(usize::MAX, |entries| entries.paging.ratio);
    let (own, shared) = if exceeds_index_top(pass, ratio, max_seq_len) {
        (shape.index_top, 0)
    } else {
        (0, max_seq_len / ratio)
    };
    let own = own + shape.window;
    let gathered = shape.head_dim * GATHERED_BYTES;
    TileCost {
        span: shared * gathered + 4 * (max_seq_len / ratio),
        row: own * gathered + 12 * shape.heads * (own + shared + shape.head_dim),
    }
}

/// Some of what a tile attends to.
struct AttendedRows {
    /// The cached rows, `[tile's rows or spans, columns, dim]`. Those that a row may not see come last.
    rows: Tensor,
    ratio: usize,
}

fn attend_tile(pass: Pass, op: &Attend<Ascend>, tile: &Tile, queries: &Tensor, out: &Tensor) -> Result<()> {
    let stream = pass.stream;
    let tokens = tile.rows.len();
    let heads = pass.shape.heads;
    let dim = pass.shape.head_dim;
    let window = pass.list(StepList::Window(op.window.paging)).narrow(0, tile.rows.clone());
    let mut parts = vec![AttendedRows { rows: gather(pass, &op.window.rows(), &window)?, ratio: 1 }];
    if let Some(entries) = op.entries.filter(|entries| tile.max_seq_len >= entries.paging.ratio) {
        let ratio = entries.paging.ratio;
        let rows =
            if exceeds_index_top(pass, ratio, tile.max_seq_len) { chosen_entries } else { all_entries }(
                pass, entries, tile,
            )?;
        parts.push(AttendedRows { rows, ratio });
    }
    // The queries that see the same rows are one matrix.
    let batched = |tensor: &Tensor, seen: &AttendedRows| {
        let count = seen.rows.shape()[0];
        tensor.reshape(&[count, tokens / count * heads, tensor.shape()[2]])
    };
    let queries = stream.converted(queries, Dtype::F32)?;
    stream.muls(&queries, Scalar((dim as f32).sqrt().recip()), &queries)?;

    let columns: usize = parts.iter().map(|seen| seen.rows.shape()[1]).sum();
    let scores = stream.temp(Dtype::F32, &[tokens, heads, columns + 1])?;
    stream.inplace_copy(&scores.select(2, columns), op.sinks)?;
    let mut places = Vec::<Range<usize>>::new();
    for seen in &parts {
        let first = places.last().map_or(0, |place| place.end);
        let place = first..first + seen.rows.shape()[1];
        let products = stream.temp(Dtype::F32, &[tokens, heads, place.len()])?;
        stream.batch_matmul(
            &batched(&queries, seen),
            &seen.rows.transpose(),
            &batched(&products, seen),
            0,
        )?;
        pass.mask_scores(tile, seen.ratio, &products, &scores.narrow(2, place.clone()))?;
        places.push(place);
    }
    let weights = stream.temp_like(&scores)?;
    stream.softmax(&scores, 2, &weights)?;

    let sum = stream.temp_like(&queries)?;
    for (seen, place) in parts.iter().zip(places) {
        let is_first = place.start == 0;
        let term = if is_first { &sum } else { &queries };
        stream.batch_matmul(
            &batched(&weights, seen).narrow(2, place),
            &seen.rows,
            &batched(term, seen),
            0,
        )?;
        if !is_first {
            stream.add(&sum, term, Scalar(1.0), &sum)?;
        }
    }
    stream.cast(&sum, Dtype::Bf16, out)
}

/// Returns rows of a BF16 table in `f32`, in the shape of `indices`.
fn gather(pass: Pass, table: &Tensor, indices: &Tensor) -> Result<Tensor> {
    let shape = [indices.shape(), &table.shape()[1..]].concat();
    let widened = pass.stream.temp(Dtype::F32, &shape)?;
    let picked = pass.stream.temp(Dtype::Bf16, &shape)?;
    pass.stream.embedding(table, indices, &picked)?;
    pass.stream.cast(&picked, Dtype::F32, &widened)?;
    Ok(widened)
}

/// Returns `[tile's spans, entries below its `max_seq_len`, width]` in `f32`.
pub fn all_entries(pass: Pass, store: &Store, tile: &Tile) -> Result<Tensor> {
    let count = store.pages.shape()[0];
    let width = store.pages.shape()[2];
    let table = pass.list(StepList::Table(store.paging)).narrow(0, tile.spans.clone());
    let table = table.narrow(1, 0..(tile.max_seq_len / store.paging.ratio).div_ceil(store.paging.page_rows));
    let pages = gather(pass, &store.pages.reshape(&[count, store.paging.page_rows * width]), &table)?;
    let rows = pages.reshape(&[tile.spans.len(), pages.shape()[1] * store.paging.page_rows, width]);
    Ok(rows.narrow(1, 0..tile.max_seq_len / store.paging.ratio))
}

/// Returns the chosen entries, `[tile's rows, index_top, width]` in `f32`.
/// Slots are worked out in `f32`, which is exact up to 16 GiB of entries in a layer.
fn chosen_entries(pass: Pass, store: &Store, tile: &Tile) -> Result<Tensor> {
    let stream = pass.stream;
    let spans = tile.spans.len();
    let page_rows = store.paging.page_rows;
    let pages = stream
        .converted(&pass.list(StepList::Table(store.paging)).narrow(0, tile.spans.clone()), Dtype::F32)?;
    let slots = stream.temp(Dtype::F32, &[pages.elements(), page_rows])?;
    let offsets = pass.work.arange.front(&[1, page_rows]);
    let pages = pages.reshape(&[pages.elements(), 1]);
    stream.add(&offsets, &pages, Scalar(page_rows as f32), &slots)?;

    let chosen = pass.work.indexer.chosen.narrow(0, tile.rows.clone());
    let by_span = |tensor: &Tensor| tensor.reshape(&[spans, tensor.elements() / spans]);
    let picked = stream.temp(Dtype::F32, chosen.shape())?;
    stream.gather(&by_span(&slots), 1, &by_span(&chosen), &by_span(&picked))?;
    gather(pass, &store.rows(), &stream.converted(&picked, Dtype::I32)?)
}
