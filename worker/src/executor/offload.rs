//! The parts of a step that move memory: copies to and from the host tier, and sleep.

use anyhow::{Context, Result, ensure};
use pypto_kernels::Device;
use pypto_kernels::offload::PageCopy;
use pypto_proto::residence::Weights;
use pypto_proto::{CacheGroup, PageCopies, Residence};

use super::on_device::{Model, OnDevice};

impl<D: Device, M: Model<D>> OnDevice<D, M> {
    /// Takes the host tier's memory, if there is to be one.
    pub fn open_host_tier(&mut self) -> Result<()> {
        let counts: Vec<_> = self.limits.cache_groups.iter().map(|group| group.host_pages as usize).collect();
        if self.host_pages.is_none() && counts.iter().any(|&count| count > 0) {
            let host_pages = self.device.new_host_pages(&self.model.cache(), &counts);
            self.host_pages = Some(host_pages.context("cannot take the memory of --host-cache-bytes")?);
        }
        Ok(())
    }

    pub(super) fn begin_copies(&mut self, copies: &PageCopies) -> Result<()> {
        let checked = |copies: &[_]| -> Result<Vec<_>> {
            copies.iter().map(|copy| check(copy, &self.limits.cache_groups)).collect()
        };
        let (urgent, others) = (checked(&copies.urgent)?, checked(&copies.others)?);
        let host_pages = self.host_pages.as_mut().context("the worker has no host tier")?;
        Ok(self.device.copy_pages(&mut self.model.cache(), host_pages, &urgent, &others)?)
    }

    pub(super) fn finish_copies(&mut self) -> Result<()> {
        Ok(self.host_pages.as_mut().map_or(Ok(()), |host_pages| self.device.finish_copies(host_pages))?)
    }

    /// Weights that are to be dropped go with the executor, so they are left where they are.
    pub(super) fn reside(&mut self, wanted: Residence) -> Result<()> {
        self.sequences = Default::default();
        self.model.forget_adapters();
        // A cache is no use without the weights, and would be moved with them.
        let has_cache = !wanted.frees_cache && wanted.weights() == Weights::OnDevice;
        if self.has_cache && !has_cache {
            self.host_pages = None;
            self.device.free_cache(&mut self.model.cache())?;
        }
        match wanted.weights() {
            Weights::OnDevice => self.device.restore_weights()?,
            Weights::OnHost => self.device.offload_weights()?,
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

fn check(copy: &pypto_proto::PageCopy, groups: &[CacheGroup]) -> Result<PageCopy> {
    let pypto_proto::PageCopy { group, page, host_page, to_host } = *copy;
    let is_inside =
        groups.get(group as usize).is_some_and(|group| page < group.pages && host_page < group.host_pages);
    ensure!(is_inside, "{copy:?} is outside the pools");
    Ok(PageCopy { group: group as usize, page: page as usize, host_page: host_page as usize, to_host })
}
