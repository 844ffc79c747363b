//! One cache group's pages: which are held, which still hold a reusable prefix, and which are blank.

use std::collections::{BTreeMap, HashMap};

use super::prefix::Key;

/// A hold on a page. It cannot be copied and releasing consumes it, so nothing is freed twice.
#[derive(Debug)]
#[must_use = "a page that is dropped is never freed"]
pub struct Page(u32);

impl Page {
    pub fn id(&self) -> u32 {
        self.0
    }
}

#[derive(Default)]
struct State {
    holders: u32,
    key: Option<Key>,
    /// Its place in `Pool::idle`, while it is there.
    idle_since: u64,
}

pub struct Pool {
    capacity: usize,
    /// The pages handed out so far. The rest have never been touched, so they cost no memory.
    states: Vec<State>,
    /// Not held, and holding nothing.
    blank: Vec<u32>,
    /// Not held, but published. The least recently used comes first.
    idle: BTreeMap<u64, u32>,
    published: HashMap<Key, u32>,
    /// Set aside for sequences, but not chosen yet, so that what they hold is evicted as late as can be.
    promised: usize,
    clock: u64,
}

impl Pool {
    pub fn new(capacity: usize) -> Self {
        let (states, blank, idle, published) = Default::default();
        Self { capacity, states, blank, idle, published, promised: 0, clock: 0 }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Held or promised. It may be over the capacity until a promise that cannot be kept is revoked.
    pub fn taken(&self) -> usize {
        self.states.len() - self.blank.len() - self.idle.len() + self.promised
    }

    pub fn promise(&mut self, pages: usize) {
        self.promised += pages;
    }

    pub fn revoke(&mut self, pages: usize) {
        self.promised -= pages;
    }

    /// Also returns the key of what the page held, if that has been evicted.
    pub fn allocate(&mut self) -> Option<(Page, Option<Key>)> {
        let id = if let Some(id) = self.blank.pop() {
            id
        } else if self.states.len() < self.capacity {
            self.states.push(State::default());
            self.states.len() as u32 - 1
        } else {
            self.idle.pop_first()?.1
        };
        let state = &mut self.states[id as usize];
        let evicted = state.key.take().inspect(|key| _ = self.published.remove(key));
        state.holders = 1;
        Some((Page(id), evicted))
    }

    pub fn key(&self, page: &Page) -> Option<Key> {
        self.states[page.0 as usize].key
    }

    pub fn holders(&self, page: &Page) -> u32 {
        self.states[page.0 as usize].holders
    }

    pub fn has(&self, key: &Key) -> bool {
        self.published.contains_key(key)
    }

    pub fn share(&mut self, key: &Key) -> Option<Page> {
        let id = *self.published.get(key)?;
        let state = &mut self.states[id as usize];
        if state.holders == 0 {
            self.idle.remove(&state.idle_since);
        }
        state.holders += 1;
        Some(Page(id))
    }

    /// Offers a full page for reuse. Of two pages with the same contents, the first stays on offer.
    pub fn publish(&mut self, page: &Page, key: Key) {
        if *self.published.entry(key).or_insert(page.0) == page.0 {
            self.states[page.0 as usize].key = Some(key);
        }
    }

    /// Takes every page off offer. Those that are held stay with their holders.
    pub fn unpublish_all(&mut self) {
        self.published.drain().for_each(|(_, id)| self.states[id as usize].key = None);
        self.blank.extend(std::mem::take(&mut self.idle).into_values());
    }

    pub fn release(&mut self, Page(id): Page) {
        let state = &mut self.states[id as usize];
        state.holders -= 1;
        match (state.holders, state.key) {
            (1.., _) => {}
            (0, None) => self.blank.push(id),
            (0, Some(_)) => {
                self.clock += 1;
                state.idle_since = self.clock;
                self.idle.insert(self.clock, id);
            }
        }
    }

    /// Panics unless every page is in exactly one state, and `holds` are all the holds there are.
    #[cfg(test)]
    pub fn audit(&self, holds: &[u32], promised: usize) {
        let counts = |ids: &mut dyn Iterator<Item = &u32>| {
            let mut counts = vec![0; self.states.len()];
            ids.for_each(|&id| counts[id as usize] += 1);
            counts
        };
        let (holds, blank) = (counts(&mut holds.iter()), counts(&mut self.blank.iter()));
        let (idle, published) = (counts(&mut self.idle.values()), counts(&mut self.published.values()));
        assert!(self.states.len() <= self.capacity && self.taken() <= self.capacity);
        assert_eq!(self.promised, promised);
        for (id, state) in self.states.iter().enumerate() {
            let (is_free, has_key) = (state.holders == 0, state.key.is_some());
            let expected = [is_free && !has_key, is_free && has_key, has_key].map(u32::from);
            assert_eq!(
                (holds[id], [blank[id], idle[id], published[id]]),
                (state.holders, expected),
                "page {id}"
            );
        }
    }
}
