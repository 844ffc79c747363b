//! The pages of each sequence, across all cache groups.
//!
//! Pages are reserved for tokens that are planned, but published and slid out of a window only on
//! the strength of tokens that are computed. A released page can be handed out at once, even while a
//! step that uses it is running, because workers run steps in order.

mod host;

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use pypto_proto::{Description, NewPages, PageCopies};

pub use self::host::STEP_FETCH_BYTES;
use self::host::Source;
use super::pool::{Page, Pool};
use super::prefix::{Boundaries, Digest, History};

#[derive(Clone, Copy, PartialEq)]
pub enum Tiers {
    Device,
    Both,
}

struct Group {
    index: u32,
    pool: Pool,
    host: Pool,
    page_bytes: u64,
    page_tokens: usize,
    window: Option<usize>,
    stride: usize,
    lookahead: usize,
}

impl Group {
    /// The index of the first page that the token at `position` reads.
    fn first_needed(&self, position: usize) -> usize {
        let anchor = position - position % self.stride;
        self.window.map_or(0, |window| anchor.saturating_sub(window) / self.page_tokens)
    }

    /// The pages from position `from` on that a sequence needs to go on from `boundary`.
    fn needed(&self, from: usize, boundary: usize) -> Range<usize> {
        self.first_needed(boundary).max(from / self.page_tokens)..boundary / self.page_tokens
    }

    fn has(&self, history: &mut History, from: usize, boundary: usize, tiers: Tiers) -> bool {
        let mut keys = self.needed(from, boundary).map(|index| history.key(self.page_tokens, index));
        keys.all(|key| self.pool.has(&key) || tiers == Tiers::Both && self.host.has(&key))
    }

    /// How many pages a step needs that ends at position `end`.
    fn reach(&self, end: usize) -> usize {
        (end + self.lookahead).div_ceil(self.page_tokens)
    }

    /// How many more pages `table` has to be promised for such a step, in a sequence of `known` tokens.
    fn lacking(&self, table: &Table, end: usize, known: usize) -> usize {
        let end = if self.window.is_some() { end } else { end.max(known) };
        self.reach(end).saturating_sub(table.end() + table.incoming.len() + table.promised)
    }
}

/// One sequence's pages in one group. All counts are page indices from the start of the sequence.
struct Table {
    /// The index of `pages[0]`. Earlier pages have left the window.
    first: usize,
    pages: VecDeque<Page>,
    /// What follows them: the rest of a prefix that is being fetched, and then fresh pages from the pool.
    incoming: VecDeque<Source>,
    promised: usize,
    /// How far the worker knows this table.
    sent: usize,
}

impl Table {
    fn end(&self) -> usize {
        self.first + self.pages.len()
    }
}

#[must_use = "pages that are dropped are never freed"]
pub struct Tables {
    groups: Vec<Table>,
    /// The last boundary that is on offer.
    published: usize,
}

impl Tables {
    /// The entries that the worker has not been told of yet.
    pub fn take_news(&mut self) -> Vec<NewPages> {
        let changed = (0..).zip(&mut self.groups).filter(|(_, table)| table.sent < table.end());
        let news = changed.map(|(group, table)| {
            let first_index = std::mem::replace(&mut table.sent, table.first + table.pages.len());
            let pages = table.pages.range(first_index - table.first..).map(Page::id).collect();
            NewPages { group, first_index: first_index as u32, pages }
        });
        news.collect()
    }
}

pub struct Cache {
    groups: Vec<Group>,
    boundaries: Boundaries,
    prefix_caching: bool,
    /// For the step that is being planned.
    copies: PageCopies,
}

impl Cache {
    pub fn new(worker: &Description, prefix_caching: bool) -> Self {
        let groups = (0..).zip(&worker.cache_groups).map(|(index, group)| Group {
            index,
            pool: Pool::new(group.pages as usize),
            host: Pool::new(group.host_pages as usize),
            page_bytes: group.page_bytes,
            page_tokens: group.page_tokens as usize,
            window: group.window_tokens.map(|window| window as usize),
            stride: group.stride_tokens.max(1) as usize,
            lookahead: group.lookahead_tokens as usize,
        });
        let groups: Vec<_> = groups.collect();
        let ends_pages = |tokens: &usize| groups.iter().all(|group| tokens.is_multiple_of(group.page_tokens));
        let spacing = (1..).find(ends_pages).expect("page sizes have a common multiple");
        let boundaries = Boundaries { spacing, overhang: worker.caches_next_token.into() };
        Self { groups, boundaries, prefix_caching, copies: PageCopies::default() }
    }

    pub fn history(&self, tokens: Vec<u32>, root: Digest) -> History {
        History::new(tokens, self.boundaries, root)
    }

    /// The share of the full history's pages that sequences hold. Windows are sized to be filled.
    pub fn usage(&self) -> f64 {
        let usage = |pool: &Pool| pool.taken() as f64 / pool.capacity() as f64;
        self.groups
            .iter()
            .filter(|group| group.window.is_none())
            .map(|group| usage(&group.pool))
            .fold(0.0, f64::max)
    }

    /// Starts a sequence from the longest cached prefix of at most `limit` tokens. Returns its length.
    pub fn attach(&mut self, history: &mut History, limit: usize) -> (Tables, usize) {
        let cached = self.longest_hit(history, limit, Tiers::Both);
        let tables = self.groups.iter_mut().map(|group| {
            let (first, (pages, incoming)) = (group.first_needed(cached), Default::default());
            let mut table = Table { first, pages, incoming, promised: 0, sent: first };
            for index in group.needed(0, cached) {
                match group.hold(&history.key(group.page_tokens, index)) {
                    Source::Device(page) if table.incoming.is_empty() => table.pages.push_back(page),
                    source => table.incoming.push_back(source),
                }
            }
            table
        });
        (Tables { groups: tables.collect(), published: cached }, cached)
    }

    /// The longest boundary from which every group can go on. `limit` is less than the history's length.
    pub fn longest_hit(&self, history: &mut History, limit: usize, tiers: Tiers) -> usize {
        let (spacing, limit, mut hit) = (self.boundaries.spacing, self.shareable(limit), 0);
        let groups = |windowed| self.groups.iter().filter(move |group| group.window.is_some() == windowed);
        while hit < limit && groups(false).all(|group| group.has(history, hit, hit + spacing, tiers)) {
            hit += spacing;
        }
        while !groups(true).all(|group| group.has(history, 0, hit, tiers)) {
            hit -= spacing;
        }
        hit
    }

    /// The most of `tokens` that a hit could cover.
    pub fn shareable(&self, tokens: usize) -> usize {
        if self.prefix_caching { tokens - tokens % self.boundaries.spacing } else { 0 }
    }

    /// Gets the pages for a step that ends at position `end`, or nothing if a pool is short. Full-history groups
    /// promise pages for all `known` tokens at once, so a prompt that starts can finish. A sequence that is
    /// fetching gets only promises.
    pub fn reserve(&mut self, tables: &mut Tables, end: usize, known: usize) -> bool {
        let lacking = |group: &Group, table: &Table| group.lacking(table, end, known);
        let fits =
            |(group, table): (&Group, _)| group.pool.taken() + lacking(group, table) <= group.pool.capacity();
        if !self.groups.iter().zip(&tables.groups).all(fits) {
            return false;
        }
        let is_fetching = tables.is_fetching();
        for (group, table) in self.groups.iter_mut().zip(&mut tables.groups) {
            let more = lacking(group, table);
            group.pool.promise(more);
            table.promised += more;
            while !is_fetching && table.end() < group.reach(end) {
                table.pages.push_back(group.redeem(&mut self.copies.urgent));
                table.promised -= 1;
            }
        }
        true
    }

    /// How many of `others` have to be released, in order and at least one, before [`Self::reserve`] succeeds.
    pub fn releases_needed<'a>(
        &self,
        tables: &Tables,
        end: usize,
        known: usize,
        mut others: impl Iterator<Item = &'a Tables>,
    ) -> Option<usize> {
        let excess = |(group, table): (&Group, _)| {
            (group.pool.taken() + group.lacking(table, end, known)).saturating_sub(group.pool.capacity())
        };
        let mut missing: Vec<_> = self.groups.iter().zip(&tables.groups).map(excess).collect();
        // A shared page is freed with the last of its holders.
        let mut released = HashMap::<_, u32>::new();
        let last = others.position(|other| {
            for ((group, table), missing) in self.groups.iter().zip(&other.groups).zip(&mut missing) {
                let freed = table.pages.iter().filter(|page| {
                    let count = released.entry((group.index, page.id())).or_default();
                    *count += 1;
                    *count == group.pool.holders(page)
                });
                *missing = missing.saturating_sub(freed.count() + table.promised);
            }
            missing.iter().all(|&pages| pages == 0)
        });
        last.map(|index| index + 1)
    }

    pub fn take_copies(&mut self) -> Option<PageCopies> {
        Some(std::mem::take(&mut self.copies)).filter(|copies| *copies != PageCopies::default())
    }

    /// Publishes each boundary that `computed` tokens reach, and frees the pages that have left their window.
    pub fn commit(&mut self, tables: &mut Tables, history: &mut History, computed: usize) {
        let Boundaries { spacing, overhang } = self.boundaries;
        let last = self.shareable(computed.min(history.tokens.len() - overhang));
        for from in (tables.published..last).step_by(spacing) {
            for (group, table) in self.groups.iter_mut().zip(&tables.groups) {
                for index in group.needed(from, from + spacing) {
                    group
                        .pool
                        .publish(&table.pages[index - table.first], history.key(group.page_tokens, index));
                }
            }
            tables.published = from + spacing;
        }
        for (group, table) in self.groups.iter_mut().zip(&mut tables.groups) {
            let first = group.first_needed(computed);
            table.pages.drain(..first - table.first).for_each(|page| group.pool.release(page));
            table.first = first;
        }
    }

    /// Running sequences keep their pages.
    pub fn forget_prefixes(&mut self, tiers: Tiers) {
        for group in &mut self.groups {
            group.pool.unpublish_all();
            if tiers == Tiers::Both {
                group.host.unpublish_all();
            }
        }
    }

    /// Last pages first, so that they are evicted before the prefix that they depend on.
    pub fn release(&mut self, tables: Tables) {
        for (group, table) in self.groups.iter_mut().zip(tables.groups) {
            group.pool.revoke(table.promised);
            table.incoming.into_iter().rev().for_each(|source| group.let_go(source));
            table.pages.into_iter().rev().for_each(|page| group.pool.release(page));
        }
    }

    /// Panics unless `live` holds exactly the pages that the pools count as held.
    #[cfg(test)]
    pub fn audit(&self, live: &[&Tables]) {
        for (index, group) in self.groups.iter().enumerate() {
            let (mut holds, mut host_holds, mut promised) = (Vec::new(), Vec::new(), 0);
            for table in live.iter().map(|tables| &tables.groups[index]) {
                holds.extend(table.pages.iter().map(Page::id));
                promised += table.promised;
                table.incoming.iter().for_each(|source| match source {
                    Source::Device(page) => holds.push(page.id()),
                    Source::Host(page) => host_holds.push(page.id()),
                });
            }
            group.pool.audit(&holds, promised + host_holds.len());
            group.host.audit(&host_holds, 0);
        }
    }
}
