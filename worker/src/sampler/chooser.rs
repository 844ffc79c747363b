//! One sequence's sampling settings, and what they need to remember of its tokens.

use std::collections::HashMap;

use pypto_proto::Sampling;

pub struct Chooser {
    pub(super) settings: Sampling,
    generated: u32,
    /// How often each token of the sequence was generated: 0 for one seen only in the prompt.
    /// Absent when no penalty needs it.
    counts: Option<HashMap<u32, u32>>,
}

impl Chooser {
    /// What follows the prompt in `tokens` was generated before a preemption.
    pub fn new(settings: Sampling, tokens: &[u32], prompt_len: usize) -> Self {
        let (prompt, generated) = tokens.split_at(prompt_len);
        let penalised = settings.repetition_penalty != 1.0
            || settings.presence_penalty != 0.0
            || settings.frequency_penalty != 0.0;
        let counts = penalised.then(|| prompt.iter().map(|&token| (token, 0)).collect());
        let mut chooser = Self { settings, generated: 0, counts };
        generated.iter().for_each(|&token| chooser.record(token));
        chooser
    }

    pub fn record(&mut self, token: u32) {
        self.generated += 1;
        if let Some(counts) = &mut self.counts {
            *counts.entry(token).or_default() += 1;
        }
    }

    /// Whether the next token is simply the one with the highest logit, with nothing to report.
    pub fn takes_the_best(&self) -> bool {
        self.settings.temperature == 0.0
            && self.settings.top_logprobs.is_none()
            && self.settings.logit_bias.is_empty()
            && self.counts.is_none()
            && self.generated >= self.settings.min_tokens
    }

    /// Applies the bias, the penalties and `min_tokens`.
    pub(super) fn adjust(&self, logits: &mut [f32]) {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        for entry in &self.settings.logit_bias {
            logits[entry.token as usize] += entry.bias;
        }
        for (&token, &count) in self.counts.iter().flatten() {
            let logit = &mut logits[token as usize];
            *logit = if *logit > 0.0 { *logit / repetition_penalty } else { *logit * repetition_penalty };
            if count > 0 {
                *logit -= presence_penalty + frequency_penalty * count as f32;
            }
        }
        if self.generated < self.settings.min_tokens {
            self.settings.stop_tokens.iter().for_each(|&token| logits[token as usize] = f32::NEG_INFINITY);
        }
    }
}
