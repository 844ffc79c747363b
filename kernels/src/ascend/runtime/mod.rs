//! What surrounds a model's operations on a card: a step's inputs, activations, graphs, memory and timing.

mod batch;
mod bucket;
mod dp_attention;
mod graphs;
mod offload;
mod rows;
mod timeline;

use std::time::{Duration, Instant};

pub(super) use self::batch::{Batch, Input, Inputs, StepShape};
pub(super) use self::bucket::PADDING_TOKENS;
pub(super) use self::graphs::Graphs;
pub(super) use self::offload::Pages;
pub(super) use self::rows::Rows;
pub(super) use self::timeline::Timeline;
use super::Ascend;
use super::cann::{CardMemory, Communicator, Dtype, Reduce, Tensor};
use crate::Result;
use crate::ops::runtime::{DecodeLimits, Defaults, MemoryKind, PassKind, Runtime};

const SMALL_CARD_BYTES: u64 = 32 << 30;
/// The page size that the fused attention is most used with.
const PAGE_TOKENS: u32 = 128;
/// Operators number the cached tokens in 32 bits.
const MAX_CACHE_TOKENS: u64 = 1 << 30;

fn defaults(card_bytes: u64, tp_ranks: usize) -> Defaults {
    let (step_tokens, sequences) = if card_bytes <= SMALL_CARD_BYTES { (4096, 16) } else { (8192, 64) };
    Defaults {
        page_tokens: PAGE_TOKENS,
        sequences: if tp_ranks < 4 { sequences } else { 4 * sequences },
        step_tokens,
        max_cache_tokens: MAX_CACHE_TOKENS,
    }
}

impl Runtime for Ascend {
    const MEMORY: MemoryKind = MemoryKind::Dedicated;

    fn describe(&self) -> String {
        format!("npu, card {} ({}), {}", self.card.index, self.card.soc, self.options)
    }

    fn defaults(&self) -> Result<Defaults> {
        Ok(defaults(self.card.memory()?.total, self.tp_shard.ranks))
    }

    fn free_bytes(&mut self) -> Result<u64> {
        self.finish()?;
        let CardMemory { free, total } = self.card.memory()?;
        let allowed = (total as f64 * self.options.memory_utilization) as u64;
        Ok(allowed.saturating_sub(total.saturating_sub(free)))
    }

    /// A gated layer holds twice its output in a temporary, and as much again is allowed for workspace.
    fn scratch_bytes(&self) -> u64 {
        let largest = self.scratch_sizes.iter().max().unwrap_or(&0);
        let buffers = self.scratch_sizes.iter().sum::<usize>() + 3 * largest;
        buffers as u64 + if self.ep_shard.ranks > 1 { Communicator::bytes() } else { 0 }
    }

    fn root_info(&mut self) -> Result<Vec<u8>> {
        Communicator::root_info(&self.card)
    }

    fn join(&mut self, root_info: &[u8]) -> Result<()> {
        self.communicator = Some(Communicator::join(&self.card, self.ep_shard, root_info)?);
        Ok(())
    }

    fn all_reduce_min(&mut self, value: u32) -> Result<u32> {
        let Some(communicator) = &self.communicator else { return Ok(value) };
        let value = Tensor::from_host(&self.card, Dtype::I32, &[1], &[value.min(i32::MAX as u32)])?;
        communicator.all_reduce(&self.stream, &value, Reduce::Min)?;
        Ok(self.stream.read(&value)?[0])
    }

    fn set_deadline(&mut self, deadline: Instant) {
        self.card.set_deadline(deadline);
    }

    fn set_dp_padding(&mut self, rows: usize) {
        self.dp_rows = rows;
    }

    fn start_capturing(&mut self, limits: DecodeLimits) -> Vec<usize> {
        if self.options.graphs { self.graphs.start(limits) } else { Vec::new() }
    }

    fn run(
        &mut self,
        pass: PassKind,
        batch: &Batch,
        mut forward: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let counted = |device: &mut Self| {
            device.pass_serial += 1;
            forward(device)
        };
        self.run_or_replay(pass, batch, counted).inspect_err(|_| self.card.abandon())
    }

    fn finish(&mut self) -> Result<()> {
        self.stream.synchronize()?;
        self.card.reclaim()
    }

    fn mark_time(&mut self) -> Result<()> {
        self.timeline.mark(&self.card, &self.stream)
    }

    fn take_intervals(&mut self) -> Result<Vec<Duration>> {
        self.timeline.take_intervals()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_follow_the_card_and_the_tp_ranks() {
        let limits = |gigabytes: u64, tp_ranks| {
            let Defaults { page_tokens, step_tokens, sequences, .. } = defaults(gigabytes << 30, tp_ranks);
            [page_tokens, step_tokens, sequences]
        };
        assert_eq!(limits(32, 2), [128, 4096, 16]);
        assert_eq!(limits(29, 4), [128, 4096, 64]);
        assert_eq!(limits(61, 1), [128, 8192, 64]);
        assert_eq!(limits(64, 8), [128, 8192, 256]);
    }
}
