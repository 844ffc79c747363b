//! How DP ranks agree on graphs. They have sequences of their own, but share the collectives of every MoE layer.
//! Those must be of one size, and a replayed one may not pair with an eager one. So all ranks pad a step to one
//! shape or none does, and all replay graphs that they captured together or none does.

use super::bucket::Bucket;
use crate::Result;
use crate::ascend::Ascend;
use crate::ascend::cann::{Dtype, Reduce};
use crate::ops::runtime::PassKind;

impl Ascend {
    /// Returns the shape that holds every DP rank's step, if all are decode steps. This waits for the card.
    pub(super) fn agree_on_bucket(&mut self, own: Option<Bucket>, is_idle: bool) -> Result<Option<Bucket>> {
        if !self.has_dp_attention() || !self.graphs.is_on() {
            return Ok(own);
        }
        // Negating asks for the greatest value, and a size that must be equal on all ranks goes both ways.
        let proposal = match own {
            Some(Bucket { spans, span_tokens, span_wanted, max_seq_len }) => {
                let [spans, tokens, wanted, max_seq_len] =
                    [spans, span_tokens, span_wanted, max_seq_len].map(|size| size as i32);
                [-spans, -max_seq_len, tokens, -tokens, wanted, -wanted]
            }
            None if is_idle => [i32::MAX; 6],
            None => [0; 6],
        };
        let minima = self.minima(proposal)?;
        let [spans, max_seq_len, span_tokens, most_tokens, span_wanted, most_wanted] =
            minima.map(|size| size.unsigned_abs() as usize);
        let all_decode = minima[0] < 0 && span_tokens == most_tokens && span_wanted == most_wanted;
        Ok(all_decode.then_some(Bucket { spans, span_tokens, span_wanted, max_seq_len }))
    }

    /// Returns whether every DP rank is about to run `pass`. This waits for the card only if they can differ.
    pub(super) fn all_run_pass(&mut self, pass: PassKind) -> Result<bool> {
        if !self.has_dp_attention() || !self.graphs.passes_may_differ {
            return Ok(true);
        }
        let has_lora = i32::from(pass == PassKind::Lora);
        let [lowest, negated_highest] = self.minima([has_lora, -has_lora])?;
        Ok(lowest == -negated_highest)
    }

    /// Returns the minimum of each value over the ranks, without allocating.
    fn minima<const N: usize>(&mut self, mut values: [i32; N]) -> Result<[i32; N]> {
        let shared = self.stream.temp(Dtype::I32, &[N])?;
        self.readback.send(&values, &shared)?;
        self.joined().all_reduce(&self.stream, &shared, Reduce::Min)?;
        values.copy_from_slice(bytemuck::cast_slice(self.readback.receive(&shared)?));
        Ok(values)
    }
}
