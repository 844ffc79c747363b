//! The three programs on a card, with the tensors that stay there between steps.

use anyhow::{Result, ensure};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use pypto_kernels::ops::device::Span;
use pypto_kernels::simpler::{Argument, Buffer, Chip, Data, Program, Rings};

use super::batch::Batch;
use super::signature::{Dimensions, Signature};
use super::weights::Weights;
use crate::executor::pypto::runtime::rings;

pub struct Programs {
    pub chip: Chip,
    pub rings: Rings,
    pub dimensions: Dimensions,
    pub signature: Signature,
    pub prefill: Program,
    pub decode: Program,
    pub top_k: Program,
    pub weights: Weights,
    pub state: State,
}

/// What the programs write.
pub struct State {
    keys: Buffer,
    values: Buffer,
    /// The last page, which is in no sequence's table.
    scratch_page: u32,
    /// This buffer has all the rows that a step can have, since the top-k program takes no fewer.
    logits: Buffer,
    next_hidden: Buffer,
}

impl State {
    /// Returns the memory that the state takes besides the pages that sequences get.
    pub fn overhead_bytes(dimensions: &Dimensions) -> u64 {
        Self::sizes(dimensions, 0).iter().sum::<usize>() as u64
    }

    fn sizes(dimensions: &Dimensions, pages: u32) -> [usize; 4] {
        let Dimensions { rows, padded_vocab, hidden, .. } = *dimensions;
        let cache = (pages as usize + 1) * dimensions.page_elements() * 2;
        [cache, cache, rows * padded_vocab * 4, rows * hidden * 2]
    }

    /// The state starts as zeros, since attention reads whole pages, and a NaN that was left in one would spread.
    pub fn new(
        chip: &Chip,
        dimensions: &Dimensions,
        pages: u32,
        mut advancing: impl FnMut(),
    ) -> Result<Self> {
        let zeros = vec![0; 64 << 20];
        let [keys, values, logits, next_hidden] = Self::sizes(dimensions, pages).map(|bytes| {
            let mut buffer = chip.allocate(bytes)?;
            for offset in (0..bytes).step_by(zeros.len()) {
                buffer.write(offset, &zeros[..zeros.len().min(bytes - offset)])?;
                advancing();
            }
            anyhow::Ok(buffer)
        });
        Ok(Self {
            keys: keys?,
            values: values?,
            scratch_page: pages,
            logits: logits?,
            next_hidden: next_hidden?,
        })
    }
}

impl Programs {
    /// Runs a step, and leaves each row's last logits on the card. A decode step gives their best tokens.
    pub fn forward(&mut self, spans: &[Span]) -> Result<Option<Vec<u32>>> {
        let Self { signature, dimensions, state, .. } = self;
        let batch = Batch::new(spans, dimensions, state.scratch_page)?;
        let rows = batch.rows();
        let width = dimensions.id_width;
        let mut ids_in = vec![0; rows * width];
        let mut ids_out = vec![0; rows * width];
        ids_in.iter_mut().step_by(width).zip(&batch.tokens).for_each(|(id, token)| *id = *token);

        let whole = |name, buffer| signature.spec(name).argument(Data::Device(buffer), buffer.bytes());
        let by_row = |name, buffer| {
            signature.spec(name).argument(Data::Device(buffer), rows * signature.spec(name).bytes())
        };
        let mut arguments = vec![
            whole("k_cache", &state.keys),
            whole("v_cache", &state.values),
            by_row("out", &state.logits),
            by_row("next_hidden", &state.next_hidden),
            input(signature, "seq_lens", &batch.sequence_lens),
            input(signature, "block_table", &batch.page_tables),
            input(signature, "slot_mapping", &batch.slots),
            input(signature, "input_ids", &batch.tokens),
            input(signature, "chunk_lens", &batch.chunk_lens),
            input(signature, "chunk_offsets", &batch.chunk_offsets),
            input(signature, "sampled_ids_in", &ids_in),
            output(signature, "sampled_ids_out", &mut ids_out),
        ];
        arguments.extend(self.weights.iter().map(|(name, buffer)| whole(name, buffer)));
        let program = if batch.is_decode() { &self.decode } else { &self.prefill };
        self.chip.run(program, &mut arguments).map_err(|error| rings::explain(error, &self.rings))?;

        let best = batch.is_decode().then(|| Vec::from_iter(ids_out.into_iter().step_by(width)));
        self.check_tokens(best.iter().flatten().copied())?;
        Ok(best)
    }

    /// Returns the `count` best tokens of each of the first `rows`, with their logits. `count` is at most the program's.
    pub fn best(&mut self, rows: usize, count: usize) -> Result<Vec<Vec<(u32, f32)>>> {
        let signature = &self.signature;
        let width = self.dimensions.top_k;
        let control = [rows as u32, if count == 1 { 1 } else { width as u32 }];
        let mut ids = vec![0; self.dimensions.rows * width];
        let mut logits = vec![0.0; self.dimensions.rows * width];
        let mut arguments = [
            signature.spec("logits").argument(Data::Device(&self.state.logits), self.state.logits.bytes()),
            input(signature, "sampling_control", &control),
            output(signature, "topk_values", &mut logits),
            output(signature, "topk_indices", &mut ids),
        ];
        self.chip.run(&self.top_k, &mut arguments).map_err(|error| rings::explain(error, &self.rings))?;

        let row = |row: usize| (row * width..).take(count).map(|at| (ids[at], logits[at])).collect();
        let best: Vec<Vec<_>> = (0..rows).map(row).collect();
        self.check_tokens(best.iter().flatten().map(|&(token, _)| token))?;
        Ok(best)
    }

    /// Copies a row's logits to the host, from those of token `first` on.
    pub fn read_logits(&self, row: usize, first: u32, out: &mut [f32]) -> Result<()> {
        let offset = (row * self.dimensions.padded_vocab + first as usize) * size_of::<f32>();
        Ok(self.state.logits.read(offset, cast_slice_mut(out))?)
    }

    fn check_tokens(&self, tokens: impl Iterator<Item = u32>) -> Result<()> {
        let highest = tokens.max().unwrap_or(0);
        ensure!(
            (highest as usize) < self.dimensions.vocab,
            "a program chose token {highest}, which does not exist"
        );
        Ok(())
    }
}

/// The programs' `i32`s are never negative, so `u32`s have the same bytes.
fn input<'a>(signature: &Signature, name: &str, values: &'a [u32]) -> Argument<'a> {
    signature.spec(name).argument(Data::Input(cast_slice(values)), size_of_val(values))
}

fn output<'a, T: Pod>(signature: &Signature, name: &str, values: &'a mut [T]) -> Argument<'a> {
    let bytes = size_of_val(values);
    signature.spec(name).argument(Data::Output(cast_slice_mut(values)), bytes)
}
