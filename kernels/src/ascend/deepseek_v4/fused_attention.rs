//! The fused attention and indexer. Each needs a *metadata* tensor, which shares a batch's work among the card's
//! cores. One is made at the start of a pass for each kind of layer.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::CStr;

use super::Pass;
use super::lists::StepList;
use super::paging::FUSED_PAGE_ROWS;
use super::store::Store;
use crate::Result;
use crate::ascend::Ascend;
use crate::ascend::cann::{Dtype, Tensor};
use crate::ops::deepseek_v4::{Attend, CSA_RATIO, Capacity, Content, StoreShape};

const METADATA_LEN: usize = 1024;
/// Queries are laid out as rows, heads and channels.
const QUERY_LAYOUT: &CStr = c"TND";
const ROW_LAYOUT: &CStr = c"PA_ND";
const KEY_LAYOUT: &CStr = c"PA_BSND";
/// The mask modes for a band that ends at the query, and for causal attention.
const BAND: i64 = 4;
const CAUSAL: i64 = 3;
/// In this quantization mode, each head of each token has a scale.
const PER_HEAD: i64 = 0;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum MetadataKind {
    /// With no entries, the ratio is 1.
    Attention {
        ratio: usize,
    },
    Indexer,
}

/// The metadata of each kind of layer. The stock path has none.
#[derive(Default)]
pub struct OperatorMetadata(BTreeMap<MetadataKind, Tensor>);

impl OperatorMetadata {
    pub fn add(&mut self, device: &Ascend, store: &StoreShape) -> Result<()> {
        let kind = match store.content {
            Content::Window | Content::Entries => MetadataKind::Attention { ratio: store.ratio },
            Content::Keys => MetadataKind::Indexer,
            Content::State { .. } => return Ok(()),
        };
        if let Entry::Vacant(place) = self.0.entry(kind) {
            place.insert(Tensor::new(&device.card, Dtype::I32, &[METADATA_LEN])?);
        }
        Ok(())
    }

    #[rustfmt::skip]
    pub fn make(&self, pass: Pass) -> Result<()> {
        let stream = pass.stream;
        let shape = pass.shape;
        let batch = pass.batch;
        if self.0.is_empty() || batch.rows() == 0 {
            return Ok(());
        }
        let bounds = pass.list(StepList::RowBounds);
        let ends = pass.list(StepList::Ends);
        let none = stream.temp(Dtype::I32, &[0])?;
        let starts = [0].iter().chain(&batch.row_ends);
        let longest = batch.row_ends.iter().zip(starts).map(|(end, start)| end - start).max().unwrap_or(0);
        let [spans, max_seq_len, top] = [batch.sequence_lengths.len(), batch.max_seq_len, shape.index_top].map(|size| size as i64);
        self.0.iter().try_for_each(|(&kind, metadata)| match kind {
            MetadataKind::Attention { ratio } => stream.sparse_attention_metadata(
                &bounds, &none, &none, &none, &ends, shape.heads as i64, 1, shape.head_dim as i64, spans, longest, max_seq_len,
                0, if ratio == CSA_RATIO { top } else { 0 }, ratio as i64, BAND, CAUSAL, shape.window as i64 - 1, 0,
                QUERY_LAYOUT, ROW_LAYOUT, true, ratio > 1, metadata,
            ),
            MetadataKind::Indexer => stream.indexer_metadata(
                &pass.list(StepList::RowEnds), &ends, shape.index_heads as i64, 1, shape.index_dim as i64, PER_HEAD, PER_HEAD,
                spans, longest, max_seq_len, QUERY_LAYOUT, KEY_LAYOUT, top, CAUSAL, i64::MAX, i64::MAX, CSA_RATIO as i64,
                metadata,
            ),
        })
    }
}

/// Returns the indexer's choices, `[rows, 1, index_top]`.
fn chosen(pass: Pass) -> Tensor {
    pass.work.indexer.chosen.front(&[pass.batch.rows(), 1, pass.shape.index_top])
}

/// Returns the pages as `[pages, page_rows, 1, width]`, and the elements in a page.
fn with_one_head(pages: &Tensor) -> (Tensor, i64) {
    (pages.split(2, &[1, pages.shape()[2]]), pages.select(0, 0).elements() as i64)
}

/// Returns pages that the operator can read, and their table. Rows on pages that are too short are gathered first.
fn readable(pass: Pass, store: &Store) -> Result<(Tensor, Tensor)> {
    if store.paging.suits_fused() {
        return Ok((store.pages.clone(), pass.list(StepList::Table(store.paging))));
    }
    // The most that this can take is taken at every step, so that the worst-case step measures it.
    let Capacity { sequences, sequence_tokens, .. } = pass.work.capacity;
    let most_rows = sequences * (sequence_tokens / store.paging.ratio + FUSED_PAGE_ROWS);
    pass.stream.temp(Dtype::Bf16, &[most_rows, pass.shape.head_dim])?;

    let slots = pass.list(StepList::Repaged(store.paging));
    let rows = pass.stream.temp(Dtype::Bf16, &[slots.elements(), pass.shape.head_dim])?;
    pass.stream.index_select(&store.rows(), 0, &slots, &rows)?;
    let pages = rows.split(0, &[slots.elements() / FUSED_PAGE_ROWS, FUSED_PAGE_ROWS]);
    Ok((pages, pass.list(StepList::RepagedTable(store.paging))))
}

/// `queries` and `out` are `[rows, heads, head_dim]`.
#[rustfmt::skip]
pub fn attend(pass: Pass, op: &Attend<Ascend>, queries: &Tensor, out: &Tensor) -> Result<()> {
    let ratio = op.entries.map_or(1, |entries| entries.paging.ratio);
    let (window, window_page) = with_one_head(&op.window.pages);
    let window_table = pass.list(StepList::Table(op.window.paging));
    let (entries, entry_table) = op.entries.map(|entries| readable(pass, entries)).transpose()?.unzip();
    let (entries, entry_page) = entries.as_ref().map(with_one_head).unzip();
    let chosen = (ratio == CSA_RATIO).then(|| chosen(pass));
    let metadata = &pass.work.metadata.0[&MetadataKind::Attention { ratio }];
    let unused = pass.stream.temp(Dtype::F32, &[0])?;
    pass.stream.sparse_attention(
        queries, Some(&window), entries.as_ref(), None, chosen.as_ref(), Some(&window_table), entry_table.as_ref(),
        Some(&pass.list(StepList::RowBounds)), None, None, None, Some(&pass.list(StepList::Ends)), Some(op.sinks), Some(metadata),
        (pass.shape.head_dim as f64).sqrt().recip(), ratio as i64, BAND, CAUSAL, window_page, entry_page.unwrap_or(0),
        pass.shape.window as i64 - 1, 0, QUERY_LAYOUT, ROW_LAYOUT, false, out, &unused,
    )
}

/// `queries` is `[rows, heads, dim]`. There is one of `scales` and of `weights` for each head of each row.
#[rustfmt::skip]
pub fn index(pass: Pass, store: &Store, queries: &Tensor, scales: &Tensor, weights: &Tensor) -> Result<()> {
    let (keys, key_page) = with_one_head(&store.pages);
    let key_scales = store.scales.as_ref().expect("fused keys are int8");
    let metadata = &pass.work.metadata.0[&MetadataKind::Indexer];
    let unused = pass.stream.temp(Dtype::F32, &[0])?;
    pass.stream.lightning_indexer(
        queries, &keys, weights, &scales.reshape(weights.shape()), key_scales,
        Some(&pass.list(StepList::RowEnds)), Some(&pass.list(StepList::Ends)),
        Some(&pass.list(StepList::Table(store.paging))), Some(metadata),
        PER_HEAD, PER_HEAD, QUERY_LAYOUT, KEY_LAYOUT, pass.shape.index_top as i64, CAUSAL, i64::MAX, i64::MAX,
        CSA_RATIO as i64, false, key_page, store.paging.page_rows as i64, &chosen(pass), &unused,
    )
}
