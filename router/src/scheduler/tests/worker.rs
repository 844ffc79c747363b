//! A worker whose cache slots hold a digest of the prefix that wrote them. It checks every slot that
//! a token would read, so a wrong, stale or twice-used page is caught where it happens.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use pypto_proto::{Admission, Description, Step, StepResult, Token, WorkResult};

/// Small, so that prefixes are often shared and stop tokens often drawn.
pub const VOCAB: u32 = 12;

fn digest(prefix: &[u32]) -> u64 {
    let mut hasher = DefaultHasher::new();
    prefix.hash(&mut hasher);
    hasher.finish()
}

/// The whole model.
pub fn next_token(prefix: &[u32]) -> u32 {
    (digest(prefix) % u64::from(VOCAB)) as u32
}

struct Sequence {
    admission: Admission,
    /// By position.
    digests: Vec<u64>,
    /// By group and index.
    pages: HashMap<(usize, usize), u32>,
}

pub struct Worker {
    limits: Description,
    sequences: HashMap<u64, Sequence>,
    /// By group, page and offset.
    slots: HashMap<(usize, u32, usize), u64>,
}

impl Worker {
    pub fn new(limits: Description) -> Self {
        Self { limits, sequences: HashMap::new(), slots: HashMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.sequences.is_empty()
    }

    pub fn restart(&mut self) {
        *self = Self::new(self.limits.clone());
    }

    /// Whether `step` would take the request called `name` to `tokens` computed tokens.
    pub fn reaches(&self, step: &Step, name: &str, tokens: usize) -> bool {
        step.work.iter().any(|work| {
            let new = step.admitted.iter().find(|admission| admission.sequence == work.sequence);
            let (admission, computed) = match new {
                Some(admission) => (admission, admission.cached_tokens as usize),
                None => {
                    (&self.sequences[&work.sequence].admission, self.sequences[&work.sequence].digests.len())
                }
            };
            admission.request_id == name && computed + work.tokens as usize >= tokens
        })
    }

    pub fn run(&mut self, step: Step) -> StepResult {
        step.released.iter().for_each(|id| assert!(self.sequences.remove(id).is_some()));
        for admission in step.admitted {
            let digests =
                (1..=admission.cached_tokens as usize).map(|len| digest(&admission.tokens[..len])).collect();
            let (id, sequence) = (admission.sequence, Sequence { admission, digests, pages: HashMap::new() });
            assert!(self.sequences.insert(id, sequence).is_none());
        }
        assert!(self.sequences.len() <= self.limits.max_sequences as usize);
        assert!(step.work.iter().map(|work| work.tokens).sum::<u32>() <= self.limits.max_step_tokens);

        // As on a device, all of a step's writes come before its reads.
        let (mut results, mut reads) = (Vec::new(), Vec::new());
        for work in step.work {
            let Sequence { admission, digests, pages } = self.sequences.get_mut(&work.sequence).unwrap();
            for new in work.pages {
                assert!(
                    new.pages.iter().all(|&page| page < self.limits.cache_groups[new.group as usize].pages)
                );
                pages.extend(
                    (new.first_index as usize..).map(|index| (new.group as usize, index)).zip(new.pages),
                );
            }
            let (start, end) = (digests.len(), digests.len() + work.tokens as usize);
            digests.extend((start..end).map(|position| digest(&admission.tokens[..=position])));
            for (index, group) in self.limits.cache_groups.iter().enumerate() {
                let size = group.page_tokens as usize;
                let slot = |position: usize| (index, pages[&(index, position / size)], position % size);
                self.slots.extend((start..end).map(|position| (slot(position), digests[position])));
                self.slots
                    .extend((end..end + group.lookahead_tokens as usize).map(|position| (slot(position), 0)));
                let first = group.window_tokens.map_or(0, |window| start.saturating_sub(window as usize));
                reads.extend((first..end).map(|position| (slot(position), digests[position])));
            }

            let token = |id| Token { id, ..Token::default() };
            let scored =
                admission.score_from.map_or(0..0, |from| from as usize..admission.prompt_tokens as usize);
            let scored = (start + 1..=end).filter(|position| scored.contains(position));
            let scored_prompt = scored.map(|position| token(admission.tokens[position])).collect();
            let sampled = (end == admission.tokens.len()).then(|| next_token(&admission.tokens));
            admission.tokens.extend(sampled);
            let sampled = sampled.into_iter().map(token).collect();
            results.push(WorkResult {
                sequence: work.sequence,
                computed_tokens: end as u32,
                scored_prompt,
                sampled,
                error: None,
            });
        }
        for (slot, expected) in reads {
            assert_eq!(self.slots.get(&slot), Some(&expected), "slot {slot:?} holds another prefix");
        }
        StepResult { results }
    }
}
