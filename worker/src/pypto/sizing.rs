//! Settles the limits and the size of the cache. A default shrinks to what the programs and the card allow.

use anyhow::{Result, ensure};
use pypto_common::log::Bytes;
use pypto_proto::{CacheGroup, LoadRequest};

use super::programs::State;
use super::signature::Dimensions;
use crate::blueprint::Pool;
use crate::budget::{Limits, MemoryPlan};

/// `request` has passed the contract.
pub fn limits(request: &LoadRequest, dimensions: &Dimensions, model_positions: usize) -> Result<Limits> {
    let request = LoadRequest {
        max_sequences: request.max_sequences.or(Some(dimensions.rows as u32)),
        max_step_tokens: request.max_step_tokens.or(Some(dimensions.positions as u32)),
        ..request.clone()
    };
    Limits::new(
        &request,
        model_positions.min(dimensions.positions) as u32,
        Some(dimensions.page_tokens as u32),
    )
}

/// Shares out the card's `usable` bytes, if those are known. It lowers a default sequence length to what
/// the cache holds.
pub fn cache(
    request: &LoadRequest,
    dimensions: &Dimensions,
    limits: &mut Limits,
    weights: u64,
    usable: Option<u64>,
) -> Result<(MemoryPlan, Pool)> {
    let (page_elements, free) = (dimensions.page_elements() as u64, usable.unwrap_or(u64::MAX));
    let (scratch, page) = (State::overhead_bytes(dimensions), 4 * page_elements);
    let room = free.saturating_sub(weights + scratch) / page;
    ensure!(
        room > 0,
        "the model is too large for the card: it needs {} with one page of cache, but beside the rings there is {}; \
         lower --ring-heap or raise --npu-memory-utilization",
        Bytes(weights + scratch + page),
        Bytes(free),
    );
    // The runtime counts a tensor's elements in 32 bits, and one page is scratch.
    let addressable = (u64::from(u32::MAX) / page_elements).saturating_sub(1);
    // Every page is zeroed at start-up. As much again as a full batch can use is plenty for prefixes.
    let plenty =
        2 * u64::from(limits.sequences) * u64::from(limits.sequence_tokens.div_ceil(limits.page_tokens));
    let pages = request.pages.unwrap_or(room.min(addressable).min(plenty).max(1) as u32);
    ensure!(
        u64::from(pages) <= addressable,
        "--num-kv-blocks is {pages}, but the runtime can address {addressable}"
    );

    let memory = MemoryPlan { free, weights, scratch, windows: 0, page };
    let pages = limits.size_cache(&LoadRequest { pages: Some(pages), ..request.clone() }, &memory)?;
    let group = CacheGroup { page_tokens: limits.page_tokens, pages, ..CacheGroup::default() };
    Ok((memory, Pool { group, page_bytes: page }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;
    const QWEN3_14B: Dimensions = Dimensions {
        layers: 40,
        hidden: 5120,
        inner: 17408,
        heads: 40,
        kv_heads: 8,
        head_dim: 128,
        vocab: 151_936,
        padded_vocab: 152_064,
        page_tokens: 128,
        rows: 16,
        positions: 4096,
        id_width: 8,
        top_k: 32,
    };

    /// Pages and sequence length.
    fn plan(asked: Option<u32>, usable: u64) -> Result<(u32, u32)> {
        let request = LoadRequest { pages: asked, ..LoadRequest::default() };
        let mut limits = limits(&request, &QWEN3_14B, 40960)?;
        let (_, pool) = cache(&request, &QWEN3_14B, &mut limits, 28 * GIB, Some(usable))?;
        Ok((pool.group.pages, limits.sequence_tokens))
    }

    #[test]
    fn the_cache_stays_within_the_card_and_32_bits() {
        assert_eq!(plan(None, 60 * GIB).unwrap(), (818, 4096));
        assert_eq!(plan(None, 29 * GIB).unwrap(), (49, 4096));
        assert_eq!(plan(None, 28 * GIB + GIB / 4).unwrap(), (11, 1408));
        for (asked, usable, reason) in [
            (Some(819), 60, "can address 818"),
            (Some(50), 29, "room for 49"),
            (None, 28, "too large for the card"),
        ] {
            assert!(plan(asked, usable * GIB).unwrap_err().to_string().contains(reason), "{reason}");
        }
    }
}
