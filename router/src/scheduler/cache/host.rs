//! The host tier: a second pool for each group, where pages go when the device's pool evicts them.
//!
//! A sequence whose prefix is partly there is admitted at once, but gets no work until it has been *fetched*, a
//! limited amount in each step. Fetching is planned after all else, so nothing in the same step uses its pages and
//! the worker can copy them while it computes. A page that has come back stays on the host too, so that evicting it
//! again costs nothing.

use pypto_proto::PageCopy;

use super::{Cache, Group, Table, Tables};
use crate::scheduler::pool::Page;
use crate::scheduler::prefix::Key;

/// Some milliseconds' worth over PCIe or between a CPU's memories, which is less than a decode step takes.
pub const STEP_FETCH_BYTES: u64 = 128 << 20;

/// A hold on a page of a prefix.
pub enum Source {
    Device(Page),
    /// The device's pool has promised a page for it.
    Host(Page),
}

impl Group {
    pub(super) fn hold(&mut self, key: &Key) -> Source {
        self.pool.share(key).map(Source::Device).unwrap_or_else(|| {
            self.pool.promise(1);
            Source::Host(self.host.share(key).expect("it was a hit"))
        })
    }

    pub(super) fn let_go(&mut self, source: Source) {
        match source {
            Source::Device(page) => self.pool.release(page),
            Source::Host(page) => {
                self.pool.revoke(1);
                self.host.release(page);
            }
        }
    }

    /// Takes a page that was promised. What it held is saved, if the host has room.
    pub(super) fn redeem(&mut self, copies: &mut Vec<PageCopy>) -> Page {
        self.pool.revoke(1);
        let (page, evicted) = self.pool.allocate().expect("it was promised");
        let saved = evicted.and_then(|key| {
            self.host.share(&key).or_else(|| {
                let (hosted, _) = self.host.allocate()?;
                self.host.publish(&hosted, key);
                copies.push(PageCopy {
                    group: self.index,
                    page: page.id(),
                    host_page: hosted.id(),
                    to_host: true,
                });
                Some(hosted)
            })
        });
        saved.into_iter().for_each(|hosted| self.host.release(hosted));
        page
    }

    fn bring_back(&mut self, hosted: Page, copies: &mut Vec<PageCopy>) -> Page {
        // It has no key after a reset. Another sequence may have brought it back meanwhile.
        let key = self.host.key(&hosted);
        let page =
            key.and_then(|key| self.pool.share(&key)).inspect(|_| self.pool.revoke(1)).unwrap_or_else(|| {
                let page = self.redeem(copies);
                copies.push(PageCopy {
                    group: self.index,
                    page: page.id(),
                    host_page: hosted.id(),
                    to_host: false,
                });
                key.into_iter().for_each(|key| self.pool.publish(&page, key));
                page
            });
        self.host.release(hosted);
        page
    }

    fn fetch(&mut self, table: &mut Table, budget: &mut u64, copies: &mut Vec<PageCopy>) {
        while let Some(source) = table.incoming.pop_front_if(|_| *budget > 0) {
            let before = copies.len();
            table.pages.push_back(match source {
                Source::Device(page) => page,
                Source::Host(hosted) => self.bring_back(hosted, copies),
            });
            *budget = budget.saturating_sub((copies.len() - before) as u64 * self.page_bytes);
        }
    }
}

impl Tables {
    pub fn is_fetching(&self) -> bool {
        self.groups.iter().any(|table| !table.incoming.is_empty())
    }
}

impl Cache {
    pub fn has_host_tier(&self) -> bool {
        self.groups.iter().any(|group| group.host.capacity() > 0)
    }

    /// Goes on until `budget` bytes have been copied, either way.
    pub fn fetch(&mut self, tables: &mut Tables, budget: &mut u64) {
        for (group, table) in self.groups.iter_mut().zip(&mut tables.groups) {
            group.fetch(table, budget, &mut self.copies.others);
        }
    }
}
