//! Moving things between a device and its host: cache pages for the host tier, and everything for sleep.
//! A page is bytes here, whatever model it belongs to.

use crate::Result;

#[derive(Clone, Copy, Debug)]
pub struct PageCopy {
    pub group: usize,
    pub page: usize,
    pub host_page: usize,
    pub to_host: bool,
}

/// Memory that is addressed by page. A model may have several such arrays for one cache group.
pub trait Paged<D: Offload + ?Sized> {
    fn pages(&mut self) -> Vec<D::Pages<'_>>;
}

/// Every `cache` below is all the [`Paged::pages`] of a model, always in the same order.
pub trait Offload {
    /// One array that has a piece of each page of a group.
    type Pages<'a>;
    /// Host memory, where each page lies in one piece.
    type HostPages;

    /// Takes host memory for `counts[group]` pages of each group.
    fn new_host_pages(&mut self, cache: &[Self::Pages<'_>], counts: &[usize]) -> Result<Self::HostPages>;
    /// Makes the copies in order, before a pass. The pass waits only for those that are `urgent`, so it must not
    /// use the pages of the others.
    fn copy_pages(
        &mut self,
        cache: &mut [Self::Pages<'_>],
        host: &mut Self::HostPages,
        urgent: &[PageCopy],
        others: &[PageCopy],
    ) -> Result<()>;
    fn finish_copies(&mut self, _host: &mut Self::HostPages) -> Result<()> {
        Ok(())
    }

    /// Gives back the cache's memory. No step can run until it is regained, empty.
    fn free_cache(&mut self, cache: &mut [Self::Pages<'_>]) -> Result<()>;
    fn regain_cache(&mut self, _cache: &mut [Self::Pages<'_>]) -> Result<()> {
        Ok(())
    }
    /// Moves all else that is on the device to the host, unless it is there already. The cache must have been freed.
    fn offload_weights(&mut self) -> Result<()> {
        Ok(())
    }
    fn restore_weights(&mut self) -> Result<()> {
        Ok(())
    }
}
