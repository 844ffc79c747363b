//! Ends a sequence's thinking when it has used its budget of tokens.
//!
//! The decision depends on the generated tokens alone, so a sequence that is run again is cut at the same place.

use std::sync::Arc;

use pypto_common::grammar::Vocabulary;
use pypto_proto::ThinkingBudget;

pub struct ThinkingLimit {
    budget: ThinkingBudget,
    vocabulary: Arc<Vocabulary>,
    phase: Phase,
}

enum Phase {
    /// The model chooses its own tokens, and these are the ones so far.
    Counting(Vec<u32>),
    /// This many of the closing tokens have been written.
    Closing(usize),
    Over,
}

impl ThinkingLimit {
    pub fn new(budget: ThinkingBudget, vocabulary: Arc<Vocabulary>, generated: &[u32]) -> Self {
        let mut limit = Self { budget, vocabulary, phase: Phase::Counting(Vec::new()) };
        limit.check();
        for &token in generated {
            limit.record(token);
        }
        limit
    }

    /// Returns the token that must come next whatever the model would choose, if there is one.
    pub fn forced(&self) -> Option<u32> {
        let Phase::Closing(written) = self.phase else { return None };
        self.budget.closing.get(written).copied()
    }

    pub fn record(&mut self, token: u32) {
        match &mut self.phase {
            Phase::Counting(tokens) => tokens.push(token),
            Phase::Closing(written) => *written += 1,
            Phase::Over => {}
        }
        self.check();
    }

    /// Leaves the counting phase once the budget is spent. The markers are looked for in the text, because a model
    /// may spell them in several tokens.
    fn check(&mut self) {
        let Phase::Counting(tokens) = &self.phase else { return };
        if tokens.len() < self.budget.tokens as usize {
            return;
        }
        let bytes = self.vocabulary.bytes(tokens);
        let text = String::from_utf8_lossy(&bytes);
        let is_open = self.budget.begun || text.trim_start().starts_with("<think>");
        // A few more tokens may finish the last character or a marker.
        let is_midway = if is_open {
            text.ends_with(char::REPLACEMENT_CHARACTER)
                || text.rfind('<').is_some_and(|start| "</think>".starts_with(&text[start..]))
        } else {
            "<think>".starts_with(text.trim_start())
        };
        if text.contains("</think>") {
            self.phase = Phase::Over;
        } else if !is_midway || tokens.len() >= self.budget.tokens as usize + "</think>".len() {
            self.phase = if is_open { Phase::Closing(0) } else { Phase::Over };
        }
    }
}
