//! Brings back what sampling needs of the logits, with one wait.
//!
//! Each rank packs a message: the best entries of each row in its part of the vocabulary, and the rows
//! that are wanted whole. All ranks get all messages, so they sample alike with no further exchange.

use half::bf16;
use half::slice::HalfFloatSliceExt;

use crate::ascend::cann::{Dtype, Tensor, padded};
use crate::ascend::{Ascend, Fusion};
use crate::cpu::Isa;
use crate::ops::Runtime;
use crate::ops::device::{Logits, Want};
use crate::{Result, Shard};

/// The byte offsets within one rank's message, which starts with the best values.
struct LogitsMessage {
    /// The number of best entries in each row.
    best: usize,
    columns_at: usize,
    whole_rows_at: usize,
    whole_row_bytes: usize,
    bytes: usize,
}

pub fn read(
    device: &mut Ascend,
    part: &Tensor,
    vocab: usize,
    wants: &[Want],
    mut read: impl FnMut(usize, Logits),
) -> Result<()> {
    let rows = wants.len();
    let ranks = device.tp_shard.ranks;
    let most = if device.options.fuses(Fusion::Picks) { Want::MAX_BEST.min(vocab / ranks) } else { 0 };
    let count = |want: &Want| {
        if let Want::Best(count) = *want
            && count <= most
        {
            Some(count)
        } else {
            None
        }
    };
    let whole_rows: Vec<_> = (0..rows).filter(|&row| count(&wants[row]).is_none()).collect();

    let best = wants.iter().filter_map(count).max().unwrap_or(0);
    let columns_at = padded(rows * best * 2);
    let whole_row_bytes = vocab.div_ceil(ranks) * 2;
    let whole_rows_at = columns_at + padded(rows * best * 8);
    let bytes = whole_rows_at + padded(whole_rows.len() * whole_row_bytes);
    let layout = LogitsMessage { best, columns_at, whole_rows_at, whole_row_bytes, bytes };

    let messages = layout.pack_and_gather(device, part, &whole_rows)?;
    let messages = device.readback.receive(&messages)?.chunks_exact(bytes);
    let parts = messages.enumerate().map(|(rank, message)| (Shard { rank, ranks }.of(vocab), message));

    let mut candidates = Vec::new();
    let mut all = vec![0.0; if whole_rows.is_empty() { 0 } else { vocab }];
    for row in 0..rows {
        if let Ok(index) = whole_rows.binary_search(&row) {
            for (tokens, message) in parts.clone() {
                let values: &[bf16] =
                    bytemuck::cast_slice(&message[whole_rows_at + index * whole_row_bytes..]);
                values[..tokens.len()].convert_to_f32_slice(&mut all[tokens]);
            }
            let (token, peak) = Isa::best().argmax(&all);
            read(row, Logits { best: &[(token as u32, peak)], all: Some(&all) });
            continue;
        }
        candidates.clear();
        for (tokens, message) in parts.clone() {
            let values: &[bf16] = bytemuck::cast_slice(&message[..columns_at]);
            let columns: &[u64] = bytemuck::cast_slice(&message[columns_at..whole_rows_at]);
            let token = |column: u64| (tokens.start + (column as usize).min(tokens.len() - 1)) as u32;
            candidates.extend(
                (row * best..(row + 1) * best).map(|index| (token(columns[index]), values[index].to_f32())),
            );
        }
        candidates.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        read(row, Logits { best: &candidates[..count(&wants[row]).unwrap_or(best)], all: None });
    }
    device.finish()
}

impl LogitsMessage {
    /// Returns every rank's message, one after another.
    fn pack_and_gather(&self, device: &Ascend, part: &Tensor, whole_rows: &[usize]) -> Result<Tensor> {
        let stream = &device.stream;
        let rows = part.shape()[0];
        let width = part.shape()[1];
        let message = stream.temp(Dtype::I8, &[self.bytes])?;
        let values = message.piece(0, Dtype::Bf16, &[rows, self.best]);
        let columns = message.piece(self.columns_at, Dtype::I64, &[rows, self.best]);
        match self.best {
            0 => {}
            1 => {
                stream.argmax(part, 1, true, &columns)?;
                stream.gather(part, 1, &columns, &values)?;
            }
            best => stream.top_k(part, best as i64, 1, true, true, &values, &columns)?,
        }
        let whole =
            message.piece(self.whole_rows_at, Dtype::Bf16, &[whole_rows.len(), self.whole_row_bytes / 2]);
        for (index, &row) in whole_rows.iter().enumerate() {
            stream.copy(&part.select(0, row), &whole.select(0, index).front(&[width]))?;
        }

        let Some(group) = device.tp_communicator() else { return Ok(message) };
        let messages = stream.temp(Dtype::I8, &[group.shard.ranks * self.bytes])?;
        group.all_gather(stream, &message, &messages)?;
        Ok(messages)
    }
}
