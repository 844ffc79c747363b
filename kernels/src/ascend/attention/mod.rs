//! Grouped-query attention over a paged KV cache, with or without a sliding window. One fused call serves any mix
//! of prefill and decode. Outside that operator's limits, attention is composed of plain ones.

mod cache;
mod fused;
mod plain;
mod rope;

use std::ops::Range;

use self::cache::KvCache;
use super::Ascend;
use super::cann::{Dtype, Tensor};
use super::device::Norm;
use super::runtime::{Batch, PADDING_TOKENS, Rows};
use crate::Result;
use crate::ops::attention::{Attention, AttentionInputs, CacheSpec, Heads, Rotary};

impl Attention for Ascend {
    type Rotary = Tensor;
    type Cache = KvCache;

    fn page_bytes(&self, spec: &CacheSpec) -> Result<u64> {
        KvCache::page_bytes(spec)
    }

    fn new_cache(&mut self, spec: &CacheSpec, pages: usize) -> Result<KvCache> {
        let mask = fused::causal_mask(self, spec)?;
        KvCache::new(self, spec, pages, mask)
    }

    fn new_angles(&mut self, capacity: usize, dim: usize) -> Result<Rows> {
        Rows::new(self, 2 * capacity, dim)
    }

    fn load_rotary(&mut self, rotary: &Rotary, positions: usize) -> Result<Tensor> {
        rope::table(&self.card, rotary, positions.max(PADDING_TOKENS))
    }

    fn angles(&mut self, table: &Tensor, batch: &Batch, out: &mut Rows) -> Result<()> {
        let out = self.resize(out, 2 * batch.rows());
        if out.is_empty() {
            return Ok(());
        }
        self.stream.index_select(table, 1, &batch.positions(), &out.split(0, &[2, batch.rows()]))
    }

    fn attention(
        &mut self,
        inputs: AttentionInputs<Self>,
        cache: &mut KvCache,
        out: &mut Rows,
    ) -> Result<()> {
        let AttentionInputs { layer, qkv, qk_norms, angles, batch, .. } = inputs;
        let out = self.resize(out, qkv.len());
        if out.is_empty() {
            return Ok(());
        }
        let stream = &self.stream;
        let Heads { query: query_heads, key_value: kv_heads, dim } = cache.spec.heads;
        let heads = qkv.tensor().split(1, &[query_heads + 2 * kv_heads, dim]); // [rows, heads, dim]
        let contiguous = |range: Range<usize>, norm: Option<&Norm>| {
            let view = heads.narrow(1, range);
            let Some(norm) = norm else { return stream.converted(&view, Dtype::Bf16) };
            let normed = stream.temp_like(&view)?;
            norm.apply(stream, &view, &normed)?;
            Ok(normed)
        };
        let (query_norm, key_norm) = qk_norms.unzip();
        let query = contiguous(0..query_heads, query_norm)?;
        let key = contiguous(query_heads..query_heads + kv_heads, key_norm)?;
        let value = contiguous(query_heads + kv_heads..query_heads + 2 * kv_heads, None)?;
        rope::rotate(self, &query, &key, &angles.tensor())?;
        cache.write(self, layer, batch, key, value)?;

        let out = out.split(1, &[query_heads, dim]);
        if cache.fused_mask.is_some() && batch.row_ends.len() <= fused::MAX_SPANS {
            fused::attend(self, cache, layer, batch, &query, out)
        } else {
            plain::attend(self, cache, layer, batch, &query, &out)
        }
    }
}
