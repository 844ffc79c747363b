//! Puts a checkpoint on the card as the programs want it: each kind of matrix transposed to
//! `[inputs, outputs]`, and stacked by layer. The host holds one layer at a time.

use std::collections::HashMap;
use std::thread;

use anyhow::{Context, Result, bail};
use bytemuck::{Pod, cast_slice};
use half::bf16;
use pypto_common::refuse;
use pypto_kernels::Matrix;
use pypto_kernels::ops::attention::Rotary;
use pypto_kernels::simpler::{Buffer, Chip};

use super::signature::{Dimensions, Signature};
use crate::layers::norm::NormWeights;
use crate::models::decoder::{DecoderLoader, FeedForwardWeights, LayerWeights};

/// This many rows are read at a time. Transposed, a band fills a cache line of each output row.
const BAND_ROWS: usize = 32;
/// The embedding and the head are copied as they are, this many rows at a time.
const TABLE_ROWS: usize = 1024;

pub type Weights = HashMap<&'static str, Buffer>;

/// `loaded` is told the size of each piece once it is on the card.
pub fn load(
    chip: &Chip,
    dimensions: &Dimensions,
    model: &DecoderLoader,
    loaded: &mut dyn FnMut(u64),
) -> Result<Weights> {
    let rotary = &model.config.attention.rotary;
    let signature = Signature::new(dimensions);
    let buffers = signature.weights().map(|spec| Ok((spec.name, (chip.allocate(spec.bytes())?, 0))));
    let mut uploader = Uploader { buffers: buffers.collect::<Result<_>>()?, loaded };
    for layer in &model.layers {
        uploader.layer(layer)?;
    }
    uploader.norm("final_norm_weight", &model.norm)?;
    uploader.append("rope_cos", &angles(rotary, dimensions.positions, f32::cos))?;
    uploader.append("rope_sin", &angles(rotary, dimensions.positions, f32::sin))?;

    let embedding = model.vocab.embedding.matrix()?;
    let head = model.vocab.head.as_ref().unwrap_or(&model.vocab.embedding).matrix()?;
    let padding = dimensions.padded_vocab - dimensions.vocab;
    uploader.table("embed_weight", &embedding, &vec![bf16::ZERO; padding * dimensions.hidden])?;
    // A padded column then ties with the first token, and the lowest id wins a tie.
    uploader.table("lm_head_weight", &head, &read_rows(&head, 0, 1)?.repeat(padding))?;
    Ok(uploader.buffers.into_iter().map(|(name, (buffer, _))| (name, buffer)).collect())
}

struct Uploader<'a> {
    /// Each buffer comes with the number of bytes that have been written to it.
    buffers: HashMap<&'static str, (Buffer, usize)>,
    loaded: &'a mut dyn FnMut(u64),
}

impl Uploader<'_> {
    fn append<T: Pod>(&mut self, name: &str, values: &[T]) -> Result<()> {
        let (buffer, written) = self.buffers.get_mut(name).expect("the name is in the signature");
        buffer.write(*written, cast_slice(values)).with_context(|| format!("cannot upload {name}"))?;
        *written += size_of_val(values);
        (self.loaded)(size_of_val(values) as u64);
        Ok(())
    }

    fn norm(&mut self, name: &str, norm: &NormWeights) -> Result<()> {
        if norm.bias.is_some() {
            refuse!("the checkpoint has a bias for {name}, but the programs take none");
        }
        self.append(name, &norm.weights.read()?)
    }

    fn layer(&mut self, layer: &LayerWeights) -> Result<()> {
        let FeedForwardWeights::Mlp(mlp) = &layer.feed_forward else { bail!("the programs have no experts") };
        let (query_norm, key_norm) =
            layer.attention.qk_norms.as_ref().context("the model has no head norms")?;
        self.norm("input_rms_weight", &layer.attention_norm)?;
        self.norm("q_norm_weight", query_norm)?;
        self.norm("k_norm_weight", key_norm)?;
        self.norm("post_rms_weight", &layer.feed_forward_norm)?;

        let mut matrices = Vec::new();
        for fused in [&layer.attention.qkv, &layer.attention.output, &mlp.gate_up, &mlp.down] {
            matrices.extend(fused.matrices()?);
        }
        thread::scope(|scope| {
            let threads: Vec<_> = matrices.iter().map(|matrix| scope.spawn(|| transposed(matrix))).collect();
            let names = ["wq", "wk", "wv", "wo", "w_gate", "w_up", "w_down"];
            names.into_iter().zip(threads).try_for_each(|(name, thread)| {
                self.append(name, &thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
            })
        })
    }

    fn table(&mut self, name: &str, matrix: &Matrix, padding: &[bf16]) -> Result<()> {
        for first in (0..matrix.rows).step_by(TABLE_ROWS) {
            self.append(name, &read_rows(matrix, first, TABLE_ROWS)?)?;
        }
        if padding.is_empty() { Ok(()) } else { self.append(name, padding) }
    }
}

/// Reads up to `count` rows.
fn read_rows(matrix: &Matrix, first: usize, count: usize) -> Result<Vec<bf16>> {
    let mut floats = vec![0.0; count.min(matrix.rows - first) * matrix.columns];
    matrix.read_floats(first, &mut floats)?;
    Ok(floats.into_iter().map(bf16::from_f32).collect())
}

fn transposed(matrix: &Matrix) -> Result<Vec<bf16>> {
    let mut out = vec![bf16::ZERO; matrix.rows * matrix.columns];
    for first in (0..matrix.rows).step_by(BAND_ROWS) {
        let band = read_rows(matrix, first, BAND_ROWS)?;
        for (column, out) in out.chunks_exact_mut(matrix.rows).enumerate() {
            for (out, row) in out[first..].iter_mut().zip(band.chunks_exact(matrix.columns)) {
                *out = row[column];
            }
        }
    }
    Ok(out)
}

/// Returns a table of `[positions, head_dim]`, in which both channels of a pair hold the same value.
fn angles(rotary: &Rotary, positions: usize, function: fn(f32) -> f32) -> Vec<f32> {
    let channels = rotary.frequencies.repeat(2);
    let row = |position: usize| channels.iter().map(move |f| function(position as f32 * f) * rotary.scale);
    (0..positions).flat_map(row).collect()
}
