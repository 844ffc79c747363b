//! The token embedding, sharded by vocabulary, and the LM head that is tied to it.

use half::bf16;

use super::linear::Linear;
use super::weights::{fill, weight_type};
use crate::ascend::Ascend;
use crate::ascend::cann::{Dtype, Stream, Tensor};
use crate::ascend::runtime::{Batch, Input};
use crate::{Matrix, Result, WeightFormat};

pub struct Embedding {
    /// The BF16 table, with one more row of zeros for the tokens of other ranks.
    table: Tensor,
    /// The table row of each of a step's tokens.
    rows: Input,
    /// The matrix that an int8 head is made from, since such a head cannot share the table.
    to_quantize: Option<Matrix>,
}

impl Embedding {
    pub(super) fn load(
        device: &mut Ascend,
        matrix: &Matrix,
        first: usize,
        format: WeightFormat,
    ) -> Result<Self> {
        let own_tokens = matrix.rows;
        let to_quantize = (weight_type(format)? == Dtype::I8).then(|| matrix.clone());
        let table = Tensor::new(&device.card, Dtype::Bf16, &[own_tokens + 1, matrix.columns])?;
        fill(&table.narrow(0, 0..own_tokens), std::slice::from_ref(matrix), 0, false)?;
        table.select(0, own_tokens).write(&vec![bf16::ZERO; matrix.columns])?;
        let rows = device.add_input(move |step, rows| {
            let tokens = step.spans.iter().flat_map(|span| span.tokens);
            rows.extend(tokens.map(|&token| (token as usize).wrapping_sub(first).min(own_tokens) as i32));
        });
        Ok(Self { table, rows, to_quantize })
    }

    pub(super) fn tied_head(&self, device: &Ascend) -> Result<Linear> {
        match &self.to_quantize {
            Some(matrix) => Linear::load(device, std::slice::from_ref(matrix), WeightFormat::Int8),
            None => Ok(Linear::sharing(&self.table.narrow(0, 0..self.table.shape()[0] - 1))),
        }
    }

    pub(super) fn look_up(&self, stream: &Stream, batch: &Batch, out: &Tensor) -> Result<()> {
        stream.embedding(&self.table, &batch.input(self.rows), out)
    }
}
