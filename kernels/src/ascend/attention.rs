//! The paged key-value cache, and attention over it. One fused call serves any mix of prefill and
//! decode. Outside its limits, each sequence's pages are gathered and multiplied in `f32`.

use std::ops::Range;

use super::cann::{Dtype, Scalar, Stream, Tensor};
use super::offload::Pages;
use super::{Ascend, Batch, Fusion, Norm, Rows, rotary};
use crate::offload::Paged;
use crate::{Attention, CacheShape, Error, Heads, Precision, Result};

const FUSED_DIM: usize = 128;
const FUSED_PAGE_TOKENS: [usize; 3] = [128, 512, 1024];
const MAX_FUSED_GROUP: usize = 64;
const MAX_FUSED_SPANS: usize = 4096;
/// The fused operator takes a causal mask of this size, whatever the lengths.
const MASK_SIZE: usize = 2048;
/// Causal, with the last query at the last key.
const SPARSE_MODE: i64 = 3;

/// Plain attention takes as many queries at a time as give this many scores.
const TILE_SCORES: usize = 4 << 20;
/// Added to a score for each position that its key is ahead of its query.
const AHEAD_PENALTY: f32 = -1e30;

pub fn page_bytes(&CacheShape { layers, heads, page_tokens, precision, .. }: &CacheShape) -> Result<u64> {
    if precision != Precision::Bfloat16 {
        return Err(Error::Unsupported("the NPU's cache is bfloat16; float32 is the CPU's reference".into()));
    }
    if !page_tokens.is_multiple_of(16) {
        return Err(Error::Unsupported(format!("--block-size {page_tokens} is not a multiple of 16")));
    }
    Ok((2 * layers * page_tokens * heads.key_value * heads.dim * precision.bytes()) as u64)
}

pub struct Cache {
    shape: CacheShape,
    /// Keys and values, each `[pages, page_tokens, heads, dim]`.
    layers: Vec<[Tensor; 2]>,
    /// Present if the fused operator can be used.
    mask: Option<Tensor>,
}

impl Paged<Ascend> for Cache {
    fn pages(&mut self) -> Vec<Pages> {
        self.layers
            .iter()
            .flatten()
            .map(|tensor| Pages { group: self.shape.group, tensor: tensor.clone() })
            .collect()
    }
}

impl Cache {
    pub(super) fn new(device: &mut Ascend, shape: &CacheShape, pages: usize) -> Result<Self> {
        let CacheShape { group, layers, heads, page_tokens, .. } = *shape;
        let pages = device.declare_group(group, page_tokens, pages);
        // Attention reads whole pages, and a NaN would pass through a weight of zero.
        let zeroed = || {
            let tensor =
                Tensor::new(&device.card, Dtype::Bf16, &[pages, page_tokens, heads.key_value, heads.dim])?;
            device.stream.zero(&tensor).map(|()| tensor)
        };
        let layers = (0..layers).map(|_| Ok([zeroed()?, zeroed()?])).collect::<Result<_>>()?;

        let fits = heads.dim == FUSED_DIM
            && FUSED_PAGE_TOKENS.contains(&page_tokens)
            && heads.query / heads.key_value <= MAX_FUSED_GROUP;
        let mask = (fits && device.options.fuses(Fusion::Attention)).then(|| {
            let is_ahead: Vec<_> =
                (0..MASK_SIZE.pow(2)).map(|index| u8::from(index % MASK_SIZE > index / MASK_SIZE)).collect();
            Tensor::from_host(&device.card, Dtype::I8, &[MASK_SIZE; 2], &is_ahead)
        });
        if !fits && !device.graphs.follow_reach {
            tracing::warn!(
                "Attention takes the slow, plain path. The fused one needs heads of {FUSED_DIM} channels, up to \
                 {MAX_FUSED_GROUP} for each key-value head, and a --block-size among {FUSED_PAGE_TOKENS:?}"
            );
        }
        device.graphs.follow_reach |= mask.is_none();
        Ok(Self { shape: *shape, layers, mask: mask.transpose()? })
    }

    pub(super) fn attention(
        &self,
        device: &mut Ascend,
        op: &Attention<Rows, Norm, Batch>,
        out: &Tensor,
    ) -> Result<()> {
        let (stream, Heads { query: queries, key_value: keys, dim }) = (&device.stream, self.shape.heads);
        let heads = op.qkv.tensor().split(1, &[queries + 2 * keys, dim]); // [rows, heads, dim]
        let dense = |range: Range<usize>, norm: Option<&Norm>| {
            let view = heads.narrow(1, range);
            let Some(norm) = norm else { return stream.converted(&view, Dtype::Bf16) };
            let normed = stream.temp_like(&view)?;
            norm.apply(stream, &view, &normed).map(|()| normed)
        };
        let (query_norm, key_norm) = op.head_norms.unzip();
        let query = dense(0..queries, query_norm)?;
        let key = dense(queries..queries + keys, key_norm)?;
        let value = dense(queries + keys..queries + 2 * keys, None)?;
        rotary::rotate(device, &query, &key, &op.angles.tensor())?;
        self.store(device, op, [key, value])?;

        let out = out.split(1, &[queries, dim]);
        match &self.mask {
            Some(mask) if op.batch.contexts.len() <= MAX_FUSED_SPANS => {
                self.attend_fused(device, op, mask, &query, out)
            }
            _ => self.attend_plainly(device, op, &query, &out),
        }
    }

    fn store(
        &self,
        device: &Ascend,
        op: &Attention<Rows, Norm, Batch>,
        [key, value]: [Tensor; 2],
    ) -> Result<()> {
        let ([keys, values], slots) = (&self.layers[op.layer], op.batch.slots(self.shape.group));
        if device.options.fuses(Fusion::CacheWrite) {
            let stream = &device.stream;
            return stream.scatter_cache(
                &key,
                keys,
                &slots,
                &value,
                values,
                None,
                None,
                None,
                c"Norm",
                c"None",
                &[1, 1],
                &[0, 0],
            );
        }
        let (slots, width) = (slots.reshape(&[slots.elements(), 1]), key.shape()[1] * key.shape()[2]);
        let flat = |tensor: &Tensor| tensor.reshape(&[tensor.elements() / width, width]);
        device.stream.scatter_rows(&flat(keys), &slots, &flat(&key))?;
        device.stream.scatter_rows(&flat(values), &slots, &flat(&value))
    }

    fn attend_fused(
        &self,
        device: &mut Ascend,
        op: &Attention<Rows, Norm, Batch>,
        mask: &Tensor,
        query: &Tensor,
        out: Tensor,
    ) -> Result<()> {
        let CacheShape { group, heads, page_tokens, .. } = self.shape;
        let merged =
            |cache: &Tensor| cache.reshape(&[cache.shape()[0], page_tokens, heads.key_value * heads.dim]);
        let [keys, values] = self.layers[op.layer].each_ref().map(merged);
        let (query, mask, no_sums) =
            (query.unleased(), mask.clone(), device.stream.temp(Dtype::F32, &[0])?.unleased());
        let (queries, key_heads, page_tokens) =
            (heads.query as i64, heads.key_value as i64, page_tokens as i64);
        let (scale, all) = ((heads.dim as f64).sqrt().recip(), i64::from(i32::MAX));
        let is_v4 = device.options.fuses(Fusion::AttentionV4);

        #[rustfmt::skip]
        let launch = move |stream: &Stream, batch: &Batch| {
            let (table, none) = (batch.page_table(group), None);
            if is_v4 {
                stream.attention_v4(
                    &query, &[&keys], &[&values], none, Some(&mask), &batch.row_ends, &batch.contexts,
                    none, none, none, none, none, none, none, Some(&table), none, none,
                    none, none, none, none, none, none, None, none, none, none, none, none,
                    queries, scale, all, all, c"TND", key_heads, SPARSE_MODE, 0, page_tokens, 0, false, 0, 0, 0,
                    &out, &no_sums,
                )
            } else {
                stream.attention_v3(
                    &query, &[&keys], &[&values], none, Some(&mask), &batch.row_ends, &batch.contexts,
                    none, none, none, none, none, none, none, Some(&table), none, none,
                    none, none, none, none, none, none, None, none, none, none,
                    queries, scale, all, all, c"TND", key_heads, SPARSE_MODE, 0, page_tokens, 0, false, 0, 0,
                    &out, &no_sums,
                )
            }
        };
        device.launch_per_step(op.batch, launch)
    }

    fn attend_plainly(
        &self,
        device: &mut Ascend,
        op: &Attention<Rows, Norm, Batch>,
        query: &Tensor,
        out: &Tensor,
    ) -> Result<()> {
        let (CacheShape { group, heads, page_tokens, .. }, batch) = (self.shape, op.batch);
        let (counting, stream) = (device.counting(batch.reach)?, &device.stream);
        let query = stream.converted(query, Dtype::F32)?;
        stream.muls(&query, Scalar((heads.dim as f32).sqrt().recip()), &query)?;
        let positions = stream.converted(&batch.positions(), Dtype::F32)?.reshape(&[batch.rows(), 1]);
        // Its full size is taken at every step, so that the worst-case step measures it.
        let room =
            stream.temp(Dtype::F32, &[2, TILE_SCORES.max(heads.query * batch.reach).next_multiple_of(64)])?;

        let mut start = 0;
        for (span, (&end, &context)) in batch.row_ends.iter().zip(&batch.contexts).enumerate() {
            let (end, context) = (end as usize, batch.bucket.map_or(context as usize, |bucket| bucket.reach));
            let pages = batch.page_table(group).select(0, span).narrow(0, 0..context.div_ceil(page_tokens));
            let [keys, values] = &self.layers[op.layer];
            let sequence = Gathered {
                keys: gather(stream, keys, &pages, context)?,
                values: gather(stream, values, &pages, context)?,
                positions: counting.front(&[1, context]),
            };
            let tile = (TILE_SCORES / (heads.query * context)).max(1);
            for first in (start..end).step_by(tile) {
                let [query, positions, out] =
                    [&query, &positions, out].map(|all| all.narrow(0, first..end.min(first + tile)));
                sequence.attend(stream, &query, &positions, &room, &out)?;
            }
            start = end;
        }
        Ok(())
    }
}

/// `[heads, context, dim]` in `f32`.
fn gather(stream: &Stream, cache: &Tensor, pages: &Tensor, context: usize) -> Result<Tensor> {
    let &[_, page_tokens, heads, dim] = cache.shape() else { unreachable!("a cache has four axes") };
    let widened = stream.temp(Dtype::F32, &[heads, context, dim])?;
    let picked = stream.temp(Dtype::Bf16, &[pages.elements(), page_tokens, heads, dim])?;
    stream.index_select(cache, 0, pages, &picked)?;
    stream.cast(&picked.front(&[context, heads, dim]).permute(&[1, 0, 2]), Dtype::F32, &widened)?;
    Ok(widened)
}

/// One sequence's context.
struct Gathered {
    keys: Tensor,
    values: Tensor,
    /// `[1, context]`.
    positions: Tensor,
}

impl Gathered {
    /// `query` and `out` are `[rows, heads, dim]`. Each row of `room` can hold all the scores.
    fn attend(
        &self,
        stream: &Stream,
        query: &Tensor,
        positions: &Tensor,
        room: &Tensor,
        out: &Tensor,
    ) -> Result<()> {
        let (&[rows, heads, dim], &[key_heads, context, _]) = (query.shape(), self.keys.shape()) else {
            unreachable!("both have three axes")
        };
        let grouped = |width| [key_heads, heads / key_heads * rows, width];
        let query = stream.converted(&query.permute(&[1, 0, 2]), Dtype::F32)?.reshape(&grouped(dim));
        let [scores, weights] = [0, 1].map(|index| room.select(0, index).front(&grouped(context)));
        stream.batch_matmul(&query, &self.keys.transpose(), &scores, 0)?;

        let (ahead, by_head) = (weights.front(&[rows, context]), scores.reshape(&[heads, rows, context]));
        stream.add(&self.positions, positions, Scalar(-1.0), &ahead)?;
        stream.relu(&ahead, &ahead)?;
        stream.add(&by_head, &ahead, Scalar(AHEAD_PENALTY), &by_head)?;
        stream.softmax(&scores, -1, &weights)?;

        let mixed = stream.temp_like(&query)?;
        stream.batch_matmul(&weights, &self.values, &mixed, 0)?;
        stream.cast(&mixed.reshape(&[heads, rows, dim]).permute(&[1, 0, 2]), Dtype::Bf16, out)
    }
}
