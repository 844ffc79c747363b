//! The paged KV cache of a model's attention layers.
//!
//! Layers that see the same window form a cache group, which has a pool of pages of its own. The scheduler frees
//! a page of a windowed group once it has slid out of the window.

use anyhow::Result;
use pypto_kernels::ops::Attention;
use pypto_kernels::ops::attention::{CacheSpec, Heads, KvFormat};
use pypto_kernels::ops::offload::Paged;
use pypto_proto::CacheGroup;

use crate::plan::{CachePool, Limits, Sizing};

pub struct KvCache<D: Attention> {
    /// The group with full attention comes first, if there is one.
    specs: Vec<CacheSpec>,
    /// For each layer of the model, this has its group and its index within the group.
    places: Vec<(usize, usize)>,
    /// This is empty until [`Self::allocate`].
    groups: Vec<D::Cache>,
}

/// The part of the cache that belongs to one layer.
pub struct LayerCache<'a, D: Attention> {
    pub group: &'a mut D::Cache,
    pub layer: usize,
}

impl<D: Attention> KvCache<D> {
    /// `windows` has the sliding window of each layer, and `heads` are this rank's.
    pub fn new(windows: &[Option<usize>], heads: Heads, format: KvFormat, limits: &Limits) -> Self {
        let mut kinds = windows.to_vec();
        kinds.sort();
        kinds.dedup();
        let page_tokens = limits.page_tokens as usize;
        let spec = |(group, &window)| CacheSpec { group, layers: 0, heads, window, page_tokens, format };
        let mut specs: Vec<_> = kinds.iter().enumerate().map(spec).collect();
        let mut places = Vec::new();
        for window in windows {
            let spec = &mut specs[kinds.partition_point(|kind| kind < window)];
            places.push((spec.group, spec.layers));
            spec.layers += 1;
        }
        Self { specs, places, groups: Vec::new() }
    }

    pub fn pools(&self, device: &D, limits: &Limits) -> Result<Vec<CachePool>> {
        let pool = |spec: &CacheSpec| {
            let group = CacheGroup {
                page_tokens: limits.page_tokens,
                window_tokens: spec.window.map(|window| window as u32 - 1),
                ..CacheGroup::default()
            };
            // Beside a group with full attention, a window's pool has no use for more than the steps in flight and
            // two windows for each sequence, one of them for the prefix cache. The rest goes to longer contexts.
            let most_pages = match spec.window.zip(limits.window_pages(&group)) {
                Some((window, one_sequence)) if spec.group > 0 => {
                    let window_pages = (window as u32).div_ceil(limits.page_tokens) + 1;
                    window_pages.saturating_mul(2 * limits.sequences).saturating_add(one_sequence)
                }
                _ => u32::MAX,
            };
            Ok(CachePool {
                group,
                page_bytes: device.page_bytes(spec)?,
                sizing: Sizing::Elastic { most_pages },
            })
        };
        self.specs.iter().map(pool).collect()
    }

    /// Makes an empty cache with the pages of `pools`, after freeing any that there is.
    pub fn allocate(&mut self, device: &mut D, pools: &[CachePool]) -> Result<()> {
        self.groups.clear();
        for (spec, pool) in self.specs.iter().zip(pools) {
            self.groups.push(device.new_cache(spec, pool.group.pages as usize)?);
        }
        Ok(())
    }

    pub fn layer(&mut self, index: usize) -> LayerCache<'_, D> {
        let (group, layer) = self.places[index];
        LayerCache { group: &mut self.groups[group], layer }
    }

    pub fn pages(&mut self) -> Vec<D::Pages<'_>> {
        self.groups.iter_mut().flat_map(Paged::pages).collect()
    }
}
