//! The pages of each sequence, across all cache groups.
//!
//! Pages are reserved for tokens that are planned, but published and slid out of a window only on
//! the strength of tokens that are computed. A released page can be handed out at once, even while a
//! step that uses it is running, because workers run steps in order.

use std::collections::VecDeque;

use pypto_proto::{CacheGroup, NewPages};

use super::pool::{Page, Pool};
use super::prefix::Chain;

struct Group {
    pool: Pool,
    page_tokens: usize,
    window: Option<usize>,
    lookahead: usize,
}

impl Group {
    /// The index of the first page that the token at `position` reads.
    fn first_needed(&self, position: usize) -> usize {
        self.window.map_or(0, |window| position.saturating_sub(window) / self.page_tokens)
    }
}

/// One sequence's pages in one group. All counts are page indices from the start of the sequence.
struct Table {
    /// The index of `pages[0]`. Earlier pages have left the window.
    first: usize,
    pages: VecDeque<Page>,
    published: usize,
    /// How far the worker knows this table.
    sent: usize,
}

impl Table {
    fn end(&self) -> usize {
        self.first + self.pages.len()
    }
}

/// A table for each group.
#[must_use = "pages that are dropped are never freed"]
pub struct Tables(Vec<Table>);

impl Tables {
    /// The entries that the worker has not been told of yet.
    pub fn take_news(&mut self) -> Vec<NewPages> {
        let changed = (0..).zip(&mut self.0).filter(|(_, table)| table.sent < table.end());
        let news = changed.map(|(group, table)| {
            let first_index = std::mem::replace(&mut table.sent, table.first + table.pages.len());
            let pages = table.pages.range(first_index - table.first..).map(Page::id).collect();
            NewPages { group, first_index: first_index as u32, pages }
        });
        news.collect()
    }
}

/// A request's tokens so far, with their prefix keys.
pub struct History {
    pub tokens: Vec<u32>,
    /// One for each group.
    chains: Vec<Chain>,
}

pub struct Cache {
    groups: Vec<Group>,
    prefix_caching: bool,
}

impl Cache {
    pub fn new(groups: &[CacheGroup], prefix_caching: bool) -> Self {
        let groups = groups.iter().map(|group| Group {
            pool: Pool::new(group.pages as usize),
            page_tokens: group.page_tokens as usize,
            window: group.window_tokens.map(|window| window as usize),
            lookahead: group.lookahead_tokens as usize,
        });
        Self { groups: groups.collect(), prefix_caching }
    }

    pub fn history(&self, tokens: Vec<u32>, salt: Option<&str>) -> History {
        History {
            tokens,
            chains: self.groups.iter().map(|group| Chain::new(group.page_tokens, salt)).collect(),
        }
    }

    /// The share of the fullest pool that sequences hold.
    pub fn usage(&self) -> f64 {
        let usage = |pool: &Pool| pool.held() as f64 / (pool.held() + pool.available()) as f64;
        self.groups.iter().map(|group| usage(&group.pool)).fold(0.0, f64::max)
    }

    /// Starts a sequence from the longest cached prefix of at most `limit` tokens. Returns its length.
    pub fn attach(&mut self, history: &mut History, limit: usize) -> (Tables, usize) {
        let cached = self.longest_hit(history, limit);
        let tables = self.groups.iter_mut().zip(&mut history.chains).map(|(group, chain)| {
            let (first, end) = (group.first_needed(cached), cached / group.page_tokens);
            let share = |index| group.pool.share(&chain.key(&history.tokens, index)).expect("it was a hit");
            Table { first, pages: (first..end).map(share).collect(), published: end, sent: first }
        });
        (Tables(tables.collect()), cached)
    }

    /// The longest boundary from which every group can go on.
    pub fn longest_hit(&self, history: &mut History, limit: usize) -> usize {
        let mut hit = if self.prefix_caching { limit } else { 0 };
        loop {
            let before = hit;
            for (group, chain) in self.groups.iter().zip(&mut history.chains) {
                let needed = group.first_needed(hit)..hit / group.page_tokens;
                let missing =
                    needed.clone().find(|&index| !group.pool.has(&chain.key(&history.tokens, index)));
                hit = missing.unwrap_or(needed.end) * group.page_tokens;
            }
            if hit == before {
                return hit;
            }
        }
    }

    /// The most of `tokens` that a hit could cover.
    pub fn shareable(&self, tokens: usize) -> usize {
        let page = self.groups.iter().map(|group| group.page_tokens).max().unwrap_or(1);
        if self.prefix_caching { tokens - tokens % page } else { 0 }
    }

    /// Gets the pages for a step that ends at position `end`, or nothing if a pool is short.
    /// Full-history groups take pages for all `known` tokens at once, so a prompt that starts can finish.
    pub fn reserve(&mut self, tables: &mut Tables, end: usize, known: usize) -> bool {
        let lacking = |group: &Group, table: &Table| {
            let end = if group.window.is_some() { end } else { end.max(known) };
            (end + group.lookahead).div_ceil(group.page_tokens).saturating_sub(table.end())
        };
        if self
            .groups
            .iter()
            .zip(&tables.0)
            .any(|(group, table)| lacking(group, table) > group.pool.available())
        {
            return false;
        }
        for (group, table) in self.groups.iter_mut().zip(&mut tables.0) {
            for _ in 0..lacking(group, table) {
                table.pages.push_back(group.pool.allocate().expect("enough are available"));
            }
        }
        true
    }

    /// Publishes the pages that `computed` tokens fill, and frees those that have left their window.
    pub fn commit(&mut self, tables: &mut Tables, history: &mut History, computed: usize) {
        for ((group, table), chain) in self.groups.iter_mut().zip(&mut tables.0).zip(&mut history.chains) {
            while self.prefix_caching && table.published < computed / group.page_tokens {
                let key = chain.key(&history.tokens, table.published);
                group.pool.publish(&table.pages[table.published - table.first], key);
                table.published += 1;
            }
            let first = group.first_needed(computed);
            table.pages.drain(..first - table.first).for_each(|page| group.pool.release(page));
            table.first = first;
        }
    }

    /// Running sequences keep their pages.
    pub fn forget_prefixes(&mut self) {
        self.groups.iter_mut().for_each(|group| group.pool.unpublish_all());
    }

    /// Last pages first, so that they are evicted before the prefix that they depend on.
    pub fn release(&mut self, tables: Tables) {
        for (group, table) in self.groups.iter_mut().zip(tables.0) {
            table.pages.into_iter().rev().for_each(|page| group.pool.release(page));
        }
    }

    /// Panics unless `live` holds exactly the pages that the pools count as held.
    #[cfg(test)]
    pub fn audit(&self, live: &[&Tables]) {
        for (index, group) in self.groups.iter().enumerate() {
            let holds: Vec<_> = live.iter().flat_map(|tables| &tables.0[index].pages).map(Page::id).collect();
            group.pool.audit(&holds);
        }
    }
}
