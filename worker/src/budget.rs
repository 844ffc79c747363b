//! Settles the limits that the flags left open, and shares out the memory.
//! A default shrinks to what fits. A flag that does not fit is an error that names it.

use anyhow::{Result, ensure};
use pypto_common::log::Bytes;
use pypto_proto::LoadRequest;

use crate::blueprint::Pool;

const DEFAULT_PAGE_TOKENS: u32 = 32;
const DEFAULT_SEQUENCES: u32 = 32;
/// Prefill is no faster with more, and running streams wait for the whole step.
const DEFAULT_STEP_TOKENS: u32 = 512;
const MAX_CARD_TOKENS: u64 = 1 << 30;

#[derive(Clone, Debug, PartialEq)]
pub struct Limits {
    pub page_tokens: u32,
    pub sequences: u32,
    pub sequence_tokens: u32,
    pub step_tokens: u32,
}

/// In bytes.
#[derive(Clone)]
pub struct MemoryPlan {
    pub free: u64,
    pub weights: u64,
    pub scratch: u64,
    /// The sliding cache groups, which have a fixed size.
    pub windows: u64,
    pub page: u64,
}

impl Limits {
    /// `model_page` is the model's page size, if no other will do.
    pub fn new(request: &LoadRequest, model_positions: u32, model_page: Option<u32>) -> Result<Self> {
        if let Some((needed, given)) = model_page.zip(request.page_tokens) {
            ensure!(needed == given, "this model's kernels require --block-size {needed}, not {given}");
        }
        let sequence_tokens = request.max_sequence_tokens.unwrap_or(model_positions);
        ensure!(
            sequence_tokens <= model_positions,
            "--max-model-len {sequence_tokens} is more than the {model_positions} positions that the model has"
        );
        let least_step = if request.whole_prompts { sequence_tokens } else { 1 };
        let step_tokens = request.max_step_tokens.unwrap_or(DEFAULT_STEP_TOKENS.max(least_step));
        ensure!(
            step_tokens >= least_step || request.max_sequence_tokens.is_none(),
            "without chunked prefill, --max-num-batched-tokens ({step_tokens}) must be at least --max-model-len \
             ({sequence_tokens})"
        );
        Ok(Self {
            page_tokens: request.page_tokens.or(model_page).unwrap_or(DEFAULT_PAGE_TOKENS),
            sequences: request.max_sequences.unwrap_or(DEFAULT_SEQUENCES),
            sequence_tokens: if request.whole_prompts {
                sequence_tokens.min(step_tokens)
            } else {
                sequence_tokens
            },
            step_tokens,
        })
    }

    /// Chooses the number of pages, and lowers a default sequence length to what they hold.
    pub fn size_cache(&mut self, request: &LoadRequest, memory: &MemoryPlan) -> Result<u32> {
        if let Some(pages) = request.earlier_pages {
            return Ok(pages);
        }
        let taken = memory.weights.saturating_add(memory.scratch).saturating_add(memory.windows);
        let room = memory.free.saturating_sub(taken) / memory.page;
        ensure!(
            room > 0,
            "the model is too large for memory: a rank's weights need {}, scratch for steps of {} tokens {} and the \
             least cache {}, but it has {}{}; --quantization w8a8, more ranks or a lower \
             --max-num-batched-tokens{} needs less",
            Bytes(memory.weights),
            self.step_tokens,
            Bytes(memory.scratch),
            Bytes(memory.windows.saturating_add(memory.page)),
            Bytes(memory.free),
            if request.npu.is_some() { " under --npu-memory-utilization" } else { "" },
            if memory.windows > 0 { " or --max-num-seqs" } else { "" },
        );
        let pages = match request.pages {
            Some(pages) => {
                let needed = Bytes(memory.page.saturating_mul(pages.into()));
                ensure!(
                    u64::from(pages) <= room,
                    "--num-kv-blocks {pages} needs {needed}; memory has room for {room}"
                );
                pages
            }
            // A card has no other use for its memory. Its operators number the cache's tokens in 32 bits.
            None if request.npu.is_some() => room.min(MAX_CARD_TOKENS / u64::from(self.page_tokens)) as u32,
            // The prefix cache fills whatever it is given, so leave the machine half of what is free,
            // unless one sequence needs it.
            None => {
                let one_sequence = u64::from(self.sequence_tokens.div_ceil(self.page_tokens));
                let share = (room / 2).max(one_sequence.min(room - room / 10));
                share.min(one_sequence * u64::from(self.sequences)).try_into().unwrap_or(u32::MAX)
            }
        };

        let held = pages.saturating_mul(self.page_tokens);
        ensure!(
            held >= self.sequence_tokens || request.max_sequence_tokens.is_none(),
            "--max-model-len {} is more than the cache holds ({pages} pages, {held} tokens); lower it, or raise \
             --num-kv-blocks if there is memory",
            self.sequence_tokens
        );
        self.sequence_tokens = self.sequence_tokens.min(held);
        Ok(pages)
    }
}

/// Gives each group host pages for the same number of prefixes' ends, since a hit needs its share of all groups.
pub fn size_host_tier(request: &LoadRequest, pools: &mut [Pool]) -> Result<()> {
    let bytes = request.host_cache_bytes;
    if bytes == 0 {
        return Ok(());
    }
    let free = request.placement.as_ref().map_or(u64::MAX, |placement| placement.memory_bytes);
    ensure!(
        bytes < free,
        "--host-cache-bytes gives a rank {}, but it has only {}",
        Bytes(bytes),
        Bytes(free)
    );
    let spacing = pools.iter().map(|pool| pool.group.page_tokens).max().unwrap_or(1);
    let pages = |Pool { group, .. }: &Pool| {
        u64::from(group.window_tokens.unwrap_or(spacing).min(spacing).div_ceil(group.page_tokens))
    };
    let least: u64 = pools.iter().map(|pool| pages(pool) * pool.page_bytes).sum();
    ensure!(bytes >= least, "--host-cache-bytes gives a rank {bytes} bytes, but one page takes {least}");
    for pool in pools {
        pool.group.host_pages = (bytes / least * pages(pool)).try_into().unwrap_or(u32::MAX);
        pool.group.page_bytes = pool.page_bytes;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Pages and sequence length for a model of 3200 positions, which is 100 pages.
    fn plan(request: LoadRequest, room_pages: u64) -> Result<(u32, u32)> {
        let mut limits = Limits::new(&request, 3200, None)?;
        let memory =
            MemoryPlan { free: 1100 + 10 * room_pages, weights: 1000, scratch: 60, windows: 40, page: 10 };
        Ok((limits.size_cache(&request, &memory)?, limits.sequence_tokens))
    }

    #[test]
    fn defaults_shrink_to_what_fits() {
        assert_eq!(plan(LoadRequest::default(), 100_000).unwrap(), (3200, 3200));
        assert_eq!(plan(LoadRequest::default(), 1000).unwrap(), (500, 3200));
        assert_eq!(plan(LoadRequest::default(), 150).unwrap(), (100, 3200));
        assert_eq!(plan(LoadRequest::default(), 50).unwrap(), (45, 1440));
        let whole = LoadRequest { whole_prompts: true, max_step_tokens: Some(64), ..LoadRequest::default() };
        assert_eq!(plan(whole, 1000).unwrap(), (64, 64));
    }

    #[test]
    fn what_does_not_fit_is_named() {
        let message = |request, room_pages| plan(request, room_pages).unwrap_err().to_string();
        assert!(message(LoadRequest::default(), 0).contains("too large for memory"));
        assert!(
            message(LoadRequest { pages: Some(51), ..LoadRequest::default() }, 50)
                .contains("--num-kv-blocks 51")
        );
        let long = LoadRequest { max_sequence_tokens: Some(3000), ..LoadRequest::default() };
        assert!(message(long, 50).contains("--max-model-len 3000"));
    }
}
