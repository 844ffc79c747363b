//! What each layer caches, and in which group. Entries last as long as their sequence. Windows and the
//! compressors' state slide, and are kept beyond that only where a prefix can be reused.

use pypto_kernels::deepseek::{COARSE_RATIO, Content, FINE_RATIO, Shape, StoreShape};
use pypto_kernels::{Precision, Result};
use pypto_proto::CacheGroup;

use super::config::LayerKind;
use crate::budget::Limits;

/// One coarse block, so that a page holds whole entries of every layer.
pub const PAGE_TOKENS: usize = COARSE_RATIO;

const HISTORY: usize = 0;
const WINDOW: usize = 1;
const FINE_STATE: usize = 2;
const COARSE_STATE: usize = 3;
/// By group. State rows are large, so their pages are short.
const GROUP_PAGE_TOKENS: [usize; 4] = [PAGE_TOKENS, PAGE_TOKENS, FINE_RATIO, 8];

/// There is room to resume from at least this many prefixes, besides what running sequences hold.
const LEAST_RESUMABLE: u32 = 64;

/// The groups, with the sliding ones sized so that no sequence waits for their pages.
pub fn groups(shape: &Shape, limits: &Limits, lookahead_tokens: u32) -> [CacheGroup; 4] {
    let sliding = |group: usize, window: usize, stride: usize, lookahead_tokens: u32| {
        let [page_tokens, window, stride] =
            [GROUP_PAGE_TOKENS[group], window, stride].map(|size| size as u32);
        let held = (window + stride + lookahead_tokens).div_ceil(page_tokens) + 1;
        let in_flight = (2 * limits.step_tokens).div_ceil(page_tokens);
        let kept = LEAST_RESUMABLE.max(2 * limits.sequences).saturating_mul(window.div_ceil(page_tokens));
        let pages = limits.sequences.saturating_mul(held).saturating_add(in_flight).saturating_add(kept);
        CacheGroup {
            page_tokens,
            pages,
            window_tokens: Some(window),
            stride_tokens: stride,
            lookahead_tokens,
            ..CacheGroup::default()
        }
    };
    [
        CacheGroup { page_tokens: PAGE_TOKENS as u32, ..CacheGroup::default() },
        sliding(WINDOW, shape.window - 1, 1, lookahead_tokens),
        sliding(FINE_STATE, FINE_RATIO, FINE_RATIO, 0),
        sliding(COARSE_STATE, 0, COARSE_RATIO, 0),
    ]
}

/// One layer's.
pub struct Stores<S> {
    pub window: S,
    pub attention: Option<Compressed<S>>,
    pub indexer: Option<Compressed<S>>,
}

pub struct Compressed<S> {
    pub state: S,
    pub entries: S,
}

impl<S> Stores<S> {
    pub fn all(&mut self) -> impl Iterator<Item = &mut S> {
        let compressed = self.attention.iter_mut().chain(&mut self.indexer);
        [&mut self.window].into_iter().chain(compressed.flat_map(|it| [&mut it.state, &mut it.entries]))
    }

    /// Calls `make` for each store that a layer of this kind has.
    pub fn new(
        shape: &Shape,
        kind: LayerKind,
        precision: Precision,
        mut make: impl FnMut(&StoreShape) -> Result<S>,
    ) -> Result<Self> {
        let mut store = |content, group: usize, ratio, width| {
            let precision =
                if matches!(content, Content::State { .. }) { Precision::Float32 } else { precision };
            make(&StoreShape {
                content,
                group,
                page_tokens: GROUP_PAGE_TOKENS[group],
                ratio,
                width,
                precision,
            })
        };
        let window = store(Content::Window, WINDOW, 1, shape.head_dim)?;
        let mut compressed = |content, ratio, width: usize| -> Result<_> {
            let (group, copies) = if ratio == FINE_RATIO { (FINE_STATE, 4) } else { (COARSE_STATE, 2) };
            let state = store(Content::State { ratio }, group, 1, copies * width)?;
            Ok(Compressed { state, entries: store(content, HISTORY, ratio, width)? })
        };
        let indexed = kind.ratio.filter(|&ratio| ratio == FINE_RATIO);
        Ok(Self {
            window,
            attention: kind
                .ratio
                .map(|ratio| compressed(Content::Entries, ratio, shape.head_dim))
                .transpose()?,
            indexer: indexed.map(|ratio| compressed(Content::Keys, ratio, shape.index_dim)).transpose()?,
        })
    }
}
