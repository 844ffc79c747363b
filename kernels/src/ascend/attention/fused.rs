//! Attention in one call of FusedInferAttentionScore.

use super::cache::KvCache;
use crate::Result;
use crate::ascend::cann::{Dtype, Stream, Tensor};
use crate::ascend::runtime::Batch;
use crate::ascend::{Ascend, Fusion};
use crate::ops::attention::CacheSpec;

const HEAD_DIM: usize = 128;
const PAGE_TOKENS: [usize; 3] = [128, 512, 1024];
/// The most query heads that can share a key-value head.
const MAX_GROUP: usize = 64;
pub const MAX_SPANS: usize = 4096;
/// The operator takes a causal mask of this size, whatever the lengths and the window.
const MASK_SIZE: usize = 2048;
/// The sparse mode for causal attention, with the last query at the last key.
const CAUSAL: i64 = 3;
/// The sparse mode for a band around that same diagonal.
const BAND: i64 = 4;
const UNLIMITED: i64 = i32::MAX as i64;

/// Returns the operator's mask, or `None` if this cache has to take the plain path.
pub fn causal_mask(device: &mut Ascend, spec: &CacheSpec) -> Result<Option<Tensor>> {
    let fits = spec.heads.dim == HEAD_DIM
        && PAGE_TOKENS.contains(&spec.page_tokens)
        && spec.heads.query / spec.heads.key_value <= MAX_GROUP;
    if !fits && !device.graphs.follow_max_seq_len {
        tracing::warn!(
            "Attention takes the slow, plain path. The fused one needs heads of {HEAD_DIM} channels, up to \
             {MAX_GROUP} for each key-value head, and a --block-size among {PAGE_TOKENS:?}"
        );
    }
    if !fits || !device.options.fuses(Fusion::Attention) {
        device.graphs.follow_max_seq_len = true;
        return Ok(None);
    }
    let is_ahead: Vec<_> =
        (0..MASK_SIZE.pow(2)).map(|index| u8::from(index % MASK_SIZE > index / MASK_SIZE)).collect();
    Tensor::from_host(&device.card, Dtype::I8, &[MASK_SIZE; 2], &is_ahead).map(Some)
}

/// `query` and `out` are `[rows, heads, dim]`.
pub fn attend(
    device: &mut Ascend,
    cache: &KvCache,
    layer: usize,
    batch: &Batch,
    query: &Tensor,
    out: Tensor,
) -> Result<()> {
    let CacheSpec { group, heads, page_tokens, window, .. } = cache.spec;
    let merge_heads =
        |pages: &Tensor| pages.reshape(&[pages.shape()[0], page_tokens, heads.key_value * heads.dim]);
    let [keys, values] = cache.layers[layer].each_ref().map(merge_heads);
    let query = query.unleased();
    let mask = cache.fused_mask.clone();
    let no_log_sums = device.stream.temp(Dtype::F32, &[0])?.unleased();
    let [query_heads, kv_heads, page_tokens] =
        [heads.query, heads.key_value, page_tokens].map(|size| size as i64);
    let scale = (heads.dim as f64).sqrt().recip();
    // The band counts the keys before and after a query's own.
    let (mode, before, after) = match window {
        Some(window) => (BAND, (window - 1).min(UNLIMITED as usize) as i64, 0),
        None => (CAUSAL, UNLIMITED, UNLIMITED),
    };
    let is_v4 = device.options.fuses(Fusion::AttentionV4);

    #[rustfmt::skip]
    let launch = move |stream: &Stream, batch: &Batch| {
        let metadata = batch.attention_metadata(group);
        let table = metadata.page_table();
        if is_v4 {
            stream.attention_v4(
                &query, &[&keys], &[&values], None, mask.as_ref(), &batch.row_ends, &metadata.context_lengths,
                None, None, None, None, None, None, None, Some(&table), None, None,
                None, None, None, None, None, None, None, None, None, None, None, None,
                query_heads, scale, before, after, c"TND", kv_heads, mode, 0, page_tokens, 0, false, 0, 0, 0,
                &out, &no_log_sums,
            )
        } else {
            stream.attention_v3(
                &query, &[&keys], &[&values], None, mask.as_ref(), &batch.row_ends, &metadata.context_lengths,
                None, None, None, None, None, None, None, Some(&table), None, None,
                None, None, None, None, None, None, None, None, None, None,
                query_heads, scale, before, after, c"TND", kv_heads, mode, 0, page_tokens, 0, false, 0, 0,
                &out, &no_log_sums,
            )
        }
    };
    device.launch_per_step(batch, launch)
}
