//! The host tier (KV cache offloading): a second pool for each group, which takes the pages that the device evicts.
//!
//! A sequence whose prefix is partly on the host is admitted at once, but gets no work until the prefix has been
//! *fetched*, a limited amount in each step. Fetching is scheduled after all else, so nothing in the same step uses its
//! pages and the worker can copy them while it computes. A page that has come back stays on the host too, so that
//! evicting it again costs nothing.

use pypto_proto::PageCopy;

use super::page_pool::Page;
use super::prefix::PageKey;
use super::{CacheGroupManager, KvCacheManager, PageTable, PageTables};

/// The bytes that one step fetches. They take some milliseconds over PCIe or between a CPU's memories, which is less
/// than a decode step takes.
pub const STEP_FETCH_BYTES: u64 = 128 << 20;

/// A hold on a page of a cached prefix.
pub enum PrefixPage {
    Device(Page),
    /// A page of the host tier, for which the device's pool has promised a page.
    Host(Page),
}

impl CacheGroupManager {
    /// Takes a hold on a page that is known to be cached in one of the tiers.
    pub(super) fn hold(&mut self, key: &PageKey) -> PrefixPage {
        if let Some(page) = self.pool.share(key) {
            return PrefixPage::Device(page);
        }
        self.pool.promise(1);
        PrefixPage::Host(self.host.share(key).expect("the page was a hit"))
    }

    pub(super) fn release_prefix_page(&mut self, page: PrefixPage) {
        match page {
            PrefixPage::Device(page) => self.pool.release(page),
            PrefixPage::Host(page) => {
                self.pool.revoke(1);
                self.host.release(page);
            }
        }
    }

    /// Takes a page that was promised. What it held is saved in the host tier, if that has room.
    pub(super) fn allocate_promised(&mut self, copies: &mut Vec<PageCopy>) -> Page {
        self.pool.revoke(1);
        let (page, evicted) = self.pool.allocate().expect("the page was promised");
        if let Some(key) = evicted {
            self.offload(&page, key, copies);
        }
        page
    }

    /// Makes `page` the host tier's most recently used page, with a copy if the host lacks it.
    fn offload(&mut self, page: &Page, key: PageKey, copies: &mut Vec<PageCopy>) {
        if let Some(hosted) = self.host.share(&key) {
            self.host.release(hosted);
        } else if let Some((hosted, _)) = self.host.allocate() {
            self.host.publish(&hosted, key);
            copies.push(PageCopy {
                group: self.index,
                page: page.id(),
                host_page: hosted.id(),
                to_host: true,
            });
            self.host.release(hosted);
        }
    }

    /// Exchanges a hold on a host page, and its promise, for a device page with the same contents.
    fn fetch_page(&mut self, hosted: Page, copies: &mut Vec<PageCopy>) -> Page {
        // The page has no key after a reset of the prefix cache.
        let key = self.host.key(&hosted);
        // Another sequence may have fetched the page meanwhile.
        let page = if let Some(page) = key.and_then(|key| self.pool.share(&key)) {
            self.pool.revoke(1);
            page
        } else {
            let page = self.allocate_promised(copies);
            copies.push(PageCopy {
                group: self.index,
                page: page.id(),
                host_page: hosted.id(),
                to_host: false,
            });
            if let Some(key) = key {
                self.pool.publish(&page, key);
            }
            page
        };
        self.host.release(hosted);
        page
    }

    fn fetch(&mut self, table: &mut PageTable, budget: &mut u64, copies: &mut Vec<PageCopy>) {
        while *budget > 0
            && let Some(incoming) = table.incoming.pop_front()
        {
            let before = copies.len();
            table.pages.push_back(match incoming {
                PrefixPage::Device(page) => page,
                PrefixPage::Host(hosted) => self.fetch_page(hosted, copies),
            });
            *budget = budget.saturating_sub((copies.len() - before) as u64 * self.page_bytes);
        }
    }
}

impl PageTables {
    pub fn is_fetching(&self) -> bool {
        self.groups.iter().any(|table| !table.incoming.is_empty())
    }
}

impl KvCacheManager {
    pub fn has_host_tier(&self) -> bool {
        self.groups.iter().any(|group| group.host.capacity() > 0)
    }

    /// Fetches more of a sequence's prefix, until `budget` bytes have been copied in either direction.
    pub fn fetch(&mut self, tables: &mut PageTables, budget: &mut u64) {
        for (group, table) in self.groups.iter_mut().zip(&mut tables.groups) {
            group.fetch(table, budget, &mut self.copies.others);
        }
    }
}
