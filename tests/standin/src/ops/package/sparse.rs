//! The indexer, and attention over a window and entries. Each takes metadata, which on a card shares out the work.
//! Here it is a digest of what it was made for, so that metadata of another batch or layer is a fault.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::paged::{Paged, check_cache, first_position, sequences};
use crate::ops::math::{add_scaled, dot, softmax, top_k};
use crate::ops::prelude::*;

const METADATA: [usize; 1] = [1024];
const WINDOW: usize = 128;
const TOP: usize = 512;
const DIM: usize = 512;
const INDEX_HEADS: usize = 64;
const INDEX_DIM: usize = 128;

fn digest(totals: &Tensor, contexts: &Tensor, sizes: &[usize]) -> Result<Vec<i32>> {
    let mut hasher = DefaultHasher::new();
    (totals.ints()?, contexts.ints()?, sizes).hash(&mut hasher);
    Ok(vec![hasher.finish() as i32; METADATA[0]])
}

fn check_made_for(metadata: &Tensor, digest: Vec<i32>) -> Result {
    let is_same = metadata.ints()?.into_iter().eq(digest.into_iter().map(i64::from));
    ensure!(is_same, CORE_EXCEPTION, "the metadata was made for other lengths or attributes");
    Ok(())
}

fn check_layouts(query: &str, cache: &str, expected: &str) -> Result {
    require!(query == "TND" && cache == expected, "the layouts must be TND and {expected}");
    Ok(())
}

operator!(custom VllmQuantLightningIndexerMetadata {
    ends: Tensor, contexts: Tensor, heads: Is<64>, key_heads: Is<1>, dim: Is<128>, query_mode: Is<0>, key_mode: Is<0>,
    batch: usize, longest_query: usize, longest_context: usize, query_layout: String, key_layout: String, top: usize,
    sparse_mode: Is<3>, pre_tokens: Is<{ i64::MAX }>, next_tokens: Is<{ i64::MAX }>, ratio: usize, metadata: Tensor,
});

impl Operator for VllmQuantLightningIndexerMetadata {
    fn check(&self) -> Result {
        check_layouts(&self.query_layout, &self.key_layout, "PA_BSND")?;
        self.ends.like(self.contexts.is(I32, &[self.batch])?)?;
        self.metadata.is(I32, &METADATA).map(drop)
    }

    fn run(&self) -> Result {
        self.metadata.put(&digest(&self.ends, &self.contexts, &[self.top, self.ratio])?)
    }
}

operator!(custom VllmQuantLightningIndexer {
    query: Tensor, key: Tensor, weights: Tensor, query_scale: Tensor, key_scale: Tensor, ends: Tensor, contexts: Tensor,
    table: Tensor, metadata: Tensor, query_mode: Is<0>, key_mode: Is<0>, query_layout: String, key_layout: String,
    top: usize, sparse_mode: Is<3>, pre_tokens: Is<{ i64::MAX }>, next_tokens: Is<{ i64::MAX }>, ratio: usize,
    return_values: Flag<false>, stride: usize, scale_stride: usize, indices: Tensor, values: MaybeEmpty,
});

impl Operator for VllmQuantLightningIndexer {
    fn check(&self) -> Result {
        check_layouts(&self.query_layout, &self.key_layout, "PA_BSND")?;
        let [tokens, _, _] = self.query.sizes()?;
        let [batch] = self.contexts.sizes()?;
        require!(
            self.top <= 2048 && self.ratio.is_power_of_two() && self.ratio <= 128,
            "the count or ratio is unsupported"
        );
        self.query.is(I8, &[tokens, INDEX_HEADS, INDEX_DIM])?;
        check_cache(&self.key, I8, INDEX_DIM, self.stride, &self.table, batch)?;
        self.weights.like(self.query_scale.is(F16, &[tokens, INDEX_HEADS])?.dense()?)?.dense()?;
        require!(
            self.key_scale.is(F16, &self.key.dims[..3])?.strides[0] == self.scale_stride,
            "the scale's stride is wrong"
        );
        self.ends.like(self.contexts.typed(&[I32])?).and(self.metadata.is(I32, &METADATA))?;
        self.indices.is(I32, &[tokens, 1, self.top])?.dense().and(self.values.0.typed(&[F32])).map(drop)
    }

    /// A token that sees too few entries gets -1 for the rest.
    fn run(&self) -> Result {
        check_made_for(&self.metadata, digest(&self.ends, &self.contexts, &[self.top, self.ratio])?)?;
        let totals = [vec![0], self.ends.ints()?].concat();
        let contexts = self.contexts.ints()?;
        for (sequence, tokens) in sequences(&totals, self.query.dims[0])?.into_iter().enumerate() {
            let first = first_position(contexts[sequence], tokens.len())?;
            let read = |cache| {
                Paged::new(cache, &self.table, sequence)?.rows(0..(first + tokens.len()) / self.ratio)
            };
            let keys = read(&self.key)?;
            let key_scales = read(&self.key_scale)?;
            for (position, token) in (first..).zip(tokens) {
                let query = self.query.at(token).floats()?;
                let weights = self.weights.at(token).floats()?;
                let weights: Vec<_> =
                    weights.iter().zip(self.query_scale.at(token).floats()?).map(|(a, b)| a * b).collect();
                let score = |entry: usize| {
                    let heads = query.chunks(INDEX_DIM).zip(&weights);
                    key_scales[entry][0]
                        * heads.map(|(head, weight)| weight * dot(head, &keys[entry]).max(0.0)).sum::<f32>()
                };
                let scores: Vec<_> = (0..(position + 1) / self.ratio).map(score).collect();
                let mut chosen: Vec<_> =
                    top_k(&scores, self.top).into_iter().map(|entry| entry as i32).collect();
                chosen.resize(self.top, -1);
                self.indices.at(token).put(&chosen)?;
            }
        }
        Ok(())
    }
}

operator!(custom SparseAttnSharedkvMetadata {
    totals: Tensor, window_totals: MaybeEmpty, entry_totals: MaybeEmpty, queries_used: MaybeEmpty, contexts: Tensor,
    heads: usize, key_heads: Is<1>, dim: Is<512>, batch: usize, longest_query: usize, longest_context: usize,
    window_top: Is<0>, top: usize, ratio: usize, window_mask: Is<4>, entry_mask: Is<3>, left: Is<127>, right: Is<0>,
    query_layout: String, cache_layout: String, has_window: Flag<true>, has_entries: bool, metadata: Tensor,
});

impl Operator for SparseAttnSharedkvMetadata {
    fn check(&self) -> Result {
        check_layouts(&self.query_layout, &self.cache_layout, "PA_ND")?;
        self.totals.is(I32, &[self.batch + 1]).and(self.contexts.is(I32, &[self.batch]))?;
        self.metadata.is(I32, &METADATA).map(drop)
    }

    fn run(&self) -> Result {
        let sizes = [self.heads, self.top, self.ratio, self.has_entries.into()];
        self.metadata.put(&digest(&self.totals, &self.contexts, &sizes)?)
    }
}

operator!(custom SparseAttnSharedkv {
    query: Tensor, window: Tensor, entries: Option<Tensor>, window_indices: Null, indices: Option<Tensor>,
    window_table: Tensor, entry_table: Option<Tensor>, totals: Tensor, window_totals: Null, entry_totals: Null,
    queries_used: Null, contexts: Tensor, sinks: Tensor, metadata: Tensor, scale: f64, ratio: usize, window_mask: Is<4>,
    entry_mask: Is<3>, window_stride: usize, entry_stride: usize, left: Is<127>, right: Is<0>, query_layout: String,
    cache_layout: String, return_lse: Flag<false>, out: Tensor, lse: MaybeEmpty,
});

impl Operator for SparseAttnSharedkv {
    fn check(&self) -> Result {
        check_layouts(&self.query_layout, &self.cache_layout, "PA_ND")?;
        let [tokens, heads, _] = self.query.sizes()?;
        let [batch] = self.contexts.typed(&[I32])?.sizes()?;
        require!(heads.is_multiple_of(4), "{} must have a multiple of 4 heads", self.query);
        self.out
            .like(self.query.typed(HALVES)?.shaped(&[tokens, heads, DIM])?)?
            .dense()?
            .apart_from(&self.query)?;
        check_cache(&self.window, self.query.dtype, DIM, self.window_stride, &self.window_table, batch)?;
        match (&self.entries, &self.entry_table) {
            (Some(entries), Some(table)) if matches!(self.ratio, 4 | 128) => {
                check_cache(entries, self.query.dtype, DIM, self.entry_stride, table, batch)?;
            }
            (None, None) if self.indices.is_none() => {}
            _ => return Err(failure!(NN_INVALID, "cmpKv needs a block table and a ratio of 4 or 128")),
        }
        self.indices.as_ref().map(|indices| indices.is(I32, &[tokens, 1, TOP])).transpose()?;
        self.totals.is(I32, &[batch + 1]).and(self.sinks.is(F32, &[heads]))?;
        self.metadata.is(I32, &METADATA).and(self.lse.0.typed(&[F32])).map(drop)
    }

    fn run(&self) -> Result {
        let top = if self.indices.is_some() { TOP } else { 0 };
        let sizes = [self.query.dims[1], top, self.ratio, self.entries.is_some().into()];
        check_made_for(&self.metadata, digest(&self.totals, &self.contexts, &sizes)?)?;
        let contexts = self.contexts.ints()?;
        for (sequence, tokens) in sequences(&self.totals.ints()?, self.query.dims[0])?.into_iter().enumerate()
        {
            let first = first_position(contexts[sequence], tokens.len())?;
            let oldest = (first + 1).saturating_sub(WINDOW);
            let end = first + tokens.len();
            let window = Paged::new(&self.window, &self.window_table, sequence)?.rows(oldest..end)?;
            let entries = match self.entries.as_ref().zip(self.entry_table.as_ref()) {
                Some((cache, table)) => Paged::new(cache, table, sequence)?.rows(0..end / self.ratio)?,
                None => Vec::new(),
            };
            for (position, token) in (first..).zip(tokens) {
                let mut seen: Vec<_> = window
                    [(position + 1).saturating_sub(WINDOW) - oldest..=position - oldest]
                    .iter()
                    .collect();
                let visible = &entries[..entries.len().min((position + 1) / self.ratio.max(1))];
                match &self.indices {
                    Some(indices) => {
                        let chosen = indices
                            .at(token)
                            .ints()?
                            .into_iter()
                            .map_while(|index| usize::try_from(index).ok());
                        seen.extend(chosen.filter_map(|index| visible.get(index)));
                    }
                    None => seen.extend(visible),
                }
                self.attend(token, &seen)?;
            }
        }
        Ok(())
    }
}

impl SparseAttnSharedkv {
    fn attend(&self, token: usize, seen: &[&Vec<f32>]) -> Result {
        let queries = self.query.at(token).floats()?;
        let mut results = vec![0.0; queries.len()];
        for ((query, result), sink) in
            queries.chunks(DIM).zip(results.chunks_mut(DIM)).zip(self.sinks.floats()?)
        {
            let mut weights: Vec<_> =
                seen.iter().map(|row| dot(query, row) * self.scale as f32).chain([sink]).collect();
            softmax(&mut weights);
            weights.iter().zip(seen).for_each(|(&weight, row)| add_scaled(result, weight, row));
        }
        self.out.at(token).put(&results)
    }
}
