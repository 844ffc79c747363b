//! What one rank of a tensor-parallel group holds of a dense model.
//!
//! Heads, the MLP's channels and the vocabulary are shared out. With fewer key-value heads than
//! ranks, each is repeated on all the ranks whose query heads read it.

use std::ops::Range;

use anyhow::{Result, bail};
use pypto_kernels::{Heads, Share};

use super::config::Config;

#[derive(Clone, Debug)]
pub struct Shard {
    /// This rank's own.
    pub heads: Heads,
    /// Channels of the query projection.
    pub queries: Range<usize>,
    /// Channels of the key and value projections.
    pub keys: Range<usize>,
    pub inner: Range<usize>,
    pub vocab: Range<usize>,
}

impl Shard {
    pub fn new(config: &Config, share: Share) -> Result<Self> {
        let Heads { query, key_value, dim } = config.heads;
        let fits = |&ranks: &usize| {
            query.is_multiple_of(ranks)
                && (key_value.is_multiple_of(ranks) || ranks.is_multiple_of(key_value))
                && ranks <= config.inner.min(config.vocab)
        };
        if !fits(&share.ranks) {
            let sizes: Vec<_> = (1..=query).filter(fits).map(|ranks| ranks.to_string()).collect();
            bail!(
                "--tp {} does not divide the model's {query} query heads and {key_value} key-value heads; \
                 these sizes do: {}",
                share.ranks,
                sizes.join(", ")
            );
        }
        let heads = Heads { query: query / share.ranks, key_value: key_value.div_ceil(share.ranks), dim };
        let first_key = share.rank * key_value / share.ranks;
        Ok(Self {
            heads,
            queries: share.of(query * dim),
            keys: first_key * dim..(first_key + heads.key_value) * dim,
            inner: share.of(config.inner),
            vocab: share.of(config.vocab),
        })
    }
}
