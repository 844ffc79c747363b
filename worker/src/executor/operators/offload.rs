//! The parts of a step that move memory: copies to and from the host tier, and sleep.

use anyhow::{Context, Result, ensure};
use pypto_kernels::ops::Backend;
use pypto_kernels::ops::offload::PageCopy;
use pypto_proto::sleep_state::Weights;
use pypto_proto::{CacheGroup, PageCopies, SleepState};

use super::OperatorForward;

impl<D: Backend> OperatorForward<D> {
    /// Takes the host tier's memory, if there is to be one.
    pub fn open_host_tier(&mut self) -> Result<()> {
        let counts: Vec<_> = self.cache_groups.iter().map(|group| group.host_pages as usize).collect();
        if self.host_pages.is_none() && counts.iter().any(|&count| count > 0) {
            let host_pages = self.device.new_host_pages(&self.model.cache(), &counts);
            self.host_pages = Some(host_pages.context("cannot take the memory of --host-cache-bytes")?);
        }
        Ok(())
    }

    pub(super) fn begin_copies(&mut self, copies: &PageCopies) -> Result<()> {
        let urgent = checked(&copies.urgent, &self.cache_groups)?;
        let others = checked(&copies.others, &self.cache_groups)?;
        let host_pages = self.host_pages.as_mut().context("the worker has no host tier")?;
        Ok(self.device.copy_pages(&mut self.model.cache(), host_pages, &urgent, &others)?)
    }

    pub(super) fn move_memory(&mut self, wanted: SleepState) -> Result<()> {
        if let Some(adapters) = self.model.adapters() {
            adapters.forget_all();
        }
        // A cache is no use without the weights, and would be moved with them.
        let has_cache = !wanted.frees_cache && wanted.weights() == Weights::OnDevice;
        if self.has_cache && !has_cache {
            self.host_pages = None;
            self.device.free_cache(&mut self.model.cache())?;
        }
        match wanted.weights() {
            Weights::OnDevice => self.device.restore_weights()?,
            Weights::OnHost => self.device.offload_weights()?,
            // The whole executor is about to be dropped.
            Weights::Dropped => {}
        }
        if has_cache && !self.has_cache {
            self.device.regain_cache(&mut self.model.cache())?;
            self.open_host_tier()?;
        }
        self.has_cache = has_cache;
        Ok(self.device.finish()?)
    }
}

fn checked(copies: &[pypto_proto::PageCopy], groups: &[CacheGroup]) -> Result<Vec<PageCopy>> {
    let check = |copy: &pypto_proto::PageCopy| {
        let pypto_proto::PageCopy { group, page, host_page, to_host } = *copy;
        let is_inside = groups
            .get(group as usize)
            .is_some_and(|group| page < group.pages && host_page < group.host_pages);
        ensure!(is_inside, "{copy:?} is outside the pools");
        Ok(PageCopy { group: group as usize, page: page as usize, host_page: host_page as usize, to_host })
    };
    copies.iter().map(check).collect()
}
