//! What a worker knows about an admitted sequence. Every id from the router is checked here,
//! because a device may use it as an index without looking.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use pypto_kernels::{Span, Want};
use pypto_proto::{Admission, Description, Work};

use crate::sampler::{Chooser, Sampler};

pub struct Sequence {
    tokens: Vec<u32>,
    /// How many of `tokens` the cache holds.
    computed: usize,
    /// The prompt positions whose log-probabilities are to be reported.
    scored: Range<usize>,
    /// A page table for each cache group.
    pages: Vec<Vec<u32>>,
    pub chooser: Chooser,
}

impl Sequence {
    pub fn admit(admission: Admission, limits: &Description, sampler: &Sampler) -> Result<Self> {
        let Admission { tokens, prompt_tokens, cached_tokens, score_from, sampling, .. } = admission;
        let sampling = sampling.context("it has no sampling settings")?;
        let (prompt_len, computed) = (prompt_tokens as usize, cached_tokens as usize);
        ensure!(prompt_len <= tokens.len() && computed < tokens.len(), "its counts exceed its tokens");
        let biased = sampling.logit_bias.iter().map(|entry| &entry.token);
        let highest = tokens.iter().chain(&sampling.stop_tokens).chain(biased).max();
        ensure!(highest < Some(&limits.vocab_size), "token {highest:?} is outside the vocabulary");

        Ok(Self {
            chooser: sampler.chooser(sampling, &tokens, prompt_len),
            scored: score_from.map_or(0..0, |from| from as usize..prompt_len),
            pages: vec![Vec::new(); limits.cache_groups.len()],
            tokens,
            computed,
        })
    }

    /// Adds the pages of `work`, and checks that it can be done.
    pub fn prepare(&mut self, work: &Work, limits: &Description) -> Result<()> {
        for new in &work.pages {
            let group = limits.cache_groups.get(new.group as usize).context("no such cache group")?;
            ensure!(new.pages.iter().all(|&page| page < group.pages), "a page is outside the pool");
            let table = &mut self.pages[new.group as usize];
            table.resize(new.first_index as usize, 0);
            table.extend(&new.pages);
        }
        let end = self.computed + work.tokens as usize;
        ensure!(end > self.computed && end <= self.tokens.len(), "it has no tokens up to position {end}");
        for (table, group) in self.pages.iter().zip(&limits.cache_groups) {
            ensure!(table.len() * group.page_tokens as usize >= end, "it has no pages up to position {end}");
        }
        Ok(())
    }

    /// Its next `count` tokens.
    pub fn span(&self, count: usize) -> Span<'_> {
        Span { tokens: &self.tokens[self.computed..][..count], position: self.computed, pages: &self.pages }
    }

    /// Whether the distribution of the token at `position` is needed, to score or to sample it.
    pub fn needs(&self, position: usize) -> bool {
        position == self.tokens.len() || self.scored.contains(&position)
    }

    /// How much of that distribution.
    pub fn want(&self, position: usize) -> Want {
        if position < self.tokens.len() { Want::All } else { self.chooser.want() }
    }

    pub fn token(&self, position: usize) -> Option<u32> {
        self.tokens.get(position).copied()
    }

    /// Returns the new cursor.
    pub fn advance(&mut self, count: usize) -> usize {
        self.computed += count;
        self.computed
    }

    pub fn push(&mut self, token: u32) {
        self.tokens.push(token);
        self.chooser.record(token);
    }
}
