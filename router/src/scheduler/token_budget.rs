//! A step's token budget, and the rule by which short prefills share it with long ones.

use super::job::SequenceId;
use super::{Chunking, Sequence};

/// A job's priority, and how many running sequences of the same call come before it. Lower is better.
pub(super) type Standing = (i64, usize);

/// A prefill that others may bypass only if they are more urgent, or at most half as long.
#[derive(Clone, Copy)]
pub(super) struct BypassRule {
    pub priority: i64,
    pub tokens: usize,
}

impl BypassRule {
    pub fn lets_bypass(self, priority: i64, tokens: usize) -> bool {
        priority < self.priority || priority == self.priority && 2 * tokens <= self.tokens
    }
}

/// The tokens of a step that have not been given out yet.
pub(super) struct TokenBudget {
    pub left: usize,
    /// The step's long prefills, each of which has bypassed those before it.
    pub long_prefills: Vec<LongPrefill>,
    /// The best standing among the sequences that have been preempted for lack of pages, or are waiting for them.
    pub short_of_pages: Option<Standing>,
}

pub(super) struct LongPrefill {
    pub sequence: SequenceId,
    /// How many more tokens the sequence would take in this step.
    pub wanted: usize,
    rule: BypassRule,
}

impl TokenBudget {
    pub fn new(tokens: usize) -> Self {
        Self { left: tokens, long_prefills: Vec::new(), short_of_pages: None }
    }

    /// Returns how many of its `pending` tokens a prefill may have. Nothing is taken yet.
    pub fn share(&self, pending: usize, chunking: Chunking) -> usize {
        let is_long = chunking.cut(pending, usize::MAX) > self.left;
        chunking.cut(pending, if is_long { self.left.div_ceil(2) } else { self.left })
    }

    /// Returns whether a prefill may bypass all the long ones.
    pub fn lets_bypass(&self, priority: i64, tokens: usize) -> bool {
        self.long_prefills.iter().all(|long| long.rule.lets_bypass(priority, tokens))
    }

    /// Gives `sequence` its share of its `pending` tokens, and returns that share.
    pub fn take(&mut self, id: SequenceId, sequence: &Sequence, pending: usize, chunking: Chunking) -> usize {
        let tokens = self.share(pending, chunking);
        let wanted = chunking.cut(pending, usize::MAX);
        if tokens < wanted {
            let rule = BypassRule { priority: sequence.job.priority, tokens: pending };
            self.long_prefills.push(LongPrefill { sequence: id, wanted: wanted - tokens, rule });
        }
        self.left -= tokens;
        tokens
    }
}
