//! The indexer: it scores every entry that a token may see, and keeps the best, in falling order.
//!
//! The heads' weights are projected on a second stream, while the first prepares the queries.

use half::bf16;

use super::attention::{GATHERED_BYTES, all_entries, exceeds_index_top};
use super::store::Store;
use super::tiles::{Tile, TileCost};
use super::{Pass, fused_attention};
use crate::Result;
use crate::ascend::Ascend;
use crate::ascend::cann::{Dtype, Event, Scalar, Stream, Tensor};
use crate::ascend::device::Linear;
use crate::ascend::device::weights::bf16_matrix;
use crate::ops::deepseek_v4::{CSA_RATIO, Index, IndexerWeights, Shape};

pub struct Indexer {
    query: Linear,
    head_weights: Tensor,
}

impl Indexer {
    pub(super) fn load(
        device: &Ascend,
        IndexerWeights { query, head_weights }: &IndexerWeights,
    ) -> Result<Self> {
        Ok(Self {
            query: Linear::load(device, std::slice::from_ref(&query.0), query.1)?,
            head_weights: bf16_matrix(device, std::slice::from_ref(&head_weights.0), head_weights.1)?,
        })
    }
}

pub struct IndexerScratch {
    /// The chosen entries, `[tokens, index_top]`. Past the entries that a row may see, its choices mean nothing.
    pub chosen: Tensor,
    /// The fused indexer's Hadamard matrix, which evens out the channels of what is to be quantized.
    hadamard: Option<Tensor>,
    side: Stream,
    forked: Event,
    joined: Event,
}

impl IndexerScratch {
    pub fn new(device: &Ascend, shape: &Shape, tokens: usize, is_fused: bool) -> Result<Self> {
        let card = &device.card;
        let dim = shape.index_dim;
        let sign = |index: usize| {
            if ((index / dim) & (index % dim)).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 }
        };
        let hadamard = is_fused.then(|| {
            let values: Vec<_> =
                (0..dim * dim).map(|index| bf16::from_f32(sign(index) / (dim as f32).sqrt())).collect();
            Tensor::from_host(card, Dtype::Bf16, &[dim, dim], &values)
        });
        Ok(Self {
            chosen: Tensor::new(card, Dtype::I32, &[tokens, shape.index_top])?,
            hadamard: hadamard.transpose()?,
            side: Stream::new(card)?,
            forked: Event::new(card)?,
            joined: Event::new(card)?,
        })
    }

    /// Returns keys or query heads as the fused indexer takes them: in int8, with a scale in `f16` for each.
    pub fn quantize(&self, stream: &Stream, rows: &Tensor) -> Result<(Tensor, Tensor)> {
        let integers = stream.temp(Dtype::I8, rows.shape())?;
        let narrowed = stream.temp(Dtype::F16, &rows.shape()[..1])?;
        let evened = stream.temp_like(rows)?;
        let scales = stream.temp(Dtype::F32, narrowed.shape())?;
        stream.matmul(rows, self.hadamard.as_ref().expect("only the fused indexer quantizes"), &evened, 0)?;
        stream.dynamic_quant(&evened, None, &integers, &scales)?;
        stream.cast(&scales, Dtype::F16, &narrowed)?;
        Ok((integers, narrowed))
    }
}

pub fn index(pass: Pass, op: &Index<Ascend>) -> Result<()> {
    let stream = pass.stream;
    let scratch = &pass.work.indexer;
    let is_fused = pass.work.is_fused;
    if !is_fused && !exceeds_index_top(pass, CSA_RATIO, pass.batch.max_seq_len) {
        return Ok(());
    }
    let rows = op.input.len();
    let heads = pass.shape.index_heads;
    let dim = pass.shape.index_dim;
    let weights = stream.temp(if is_fused { Dtype::F16 } else { Dtype::F32 }, &[rows, heads])?;
    stream.record(&scratch.forked)?;
    scratch.side.wait(&scratch.forked)?;
    weigh_heads(&scratch.side, op, dim, &weights)?;
    scratch.side.record(&scratch.joined)?;

    let queries = stream.temp(Dtype::Bf16, &[rows, heads * dim])?;
    op.indexer.query.apply(pass.device, &op.query.tensor(), &queries)?;
    pass.rotate(&queries, dim, &pass.rope_angles(true, 1)[0])?;
    if is_fused {
        let (queries, scales) = scratch.quantize(stream, &queries.reshape(&[rows * heads, dim]))?;
        stream.wait(&scratch.joined)?;
        return fused_attention::index(pass, op.keys, &queries.split(0, &[rows, heads]), &scales, &weights);
    }
    stream.wait(&scratch.joined)?;
    let cost = |max_seq_len| {
        let entries = max_seq_len / CSA_RATIO;
        TileCost { span: entries * dim * GATHERED_BYTES, row: 4 * (heads * dim + (heads + 2) * entries) }
    };
    let mut tiles = pass.tiles(cost)?.into_iter();
    tiles.try_for_each(|tile| choose(pass, op.keys, &tile, &queries, &weights))
}

fn weigh_heads(side: &Stream, op: &Index<Ascend>, dim: usize, out: &Tensor) -> Result<()> {
    let projected = side.temp(Dtype::Bf16, out.shape())?;
    side.matmul(&op.input.tensor(), &op.indexer.head_weights.transpose(), &projected, 0)?;
    side.cast(&projected, out.dtype(), out)?;
    side.muls(out, Scalar(((dim * out.shape()[1]) as f32).sqrt().recip()), out)
}

fn choose(pass: Pass, keys: &Store, tile: &Tile, queries: &Tensor, weights: &Tensor) -> Result<()> {
    let stream = pass.stream;
    let spans = tile.spans.len();
    let rows = tile.rows.len();
    let heads = pass.shape.index_heads;
    let top = pass.shape.index_top;
    let entries = tile.max_seq_len / CSA_RATIO;
    let [queries, weights, chosen] =
        [queries, weights, &pass.work.indexer.chosen].map(|all| all.narrow(0, tile.rows.clone()));
    // The attention's tiles are cut elsewhere, so it may read the choices of rows that keep everything.
    if entries <= top {
        return stream.inplace_copy(&chosen, &pass.work.arange.front(&[top]));
    }
    let keys = all_entries(pass, keys, tile)?;
    let queries =
        stream.converted(&queries, Dtype::F32)?.reshape(&[spans, rows / spans * heads, pass.shape.index_dim]);
    let by_head = stream.temp(Dtype::F32, &[spans, rows / spans * heads, entries])?;
    stream.batch_matmul(&queries, &keys.transpose(), &by_head, 0)?;
    stream.relu(&by_head, &by_head)?;
    let scores = stream.temp(Dtype::F32, &[rows, 1, entries])?;
    stream.batch_matmul(
        &weights.split(1, &[1, heads]),
        &by_head.reshape(&[rows, heads, entries]),
        &scores,
        0,
    )?;
    pass.mask_scores(tile, CSA_RATIO, &scores, &scores)?;

    let unused = stream.temp(Dtype::F32, chosen.shape())?;
    let best = stream.temp(Dtype::I64, chosen.shape())?;
    stream.top_k(&scores.reshape(&[rows, entries]), top as i64, 1, true, true, &unused, &best)?;
    stream.cast(&best, Dtype::I32, &chosen)
}
