//! Requests that the router makes up, to try a replica before it gets any from a client.
//!
//! Every start has a *warm-up*. A restart may also have a *probe*, which shows whether an ordinary request can
//! succeed on that machine when a client's has not.

use std::time::Duration;

use anyhow::{Context, anyhow};
use pypto_proto::{Admission, Description, NewPages, Sampling, Step, Work, Workload};

use super::group::{Fault, Group, hang};

/// A probe runs this many tokens where the limits allow it, which is enough for the kernels that prompts use.
const PROBE_TOKENS: u32 = 36;
/// This many of them are generated, one in each step.
const PROBE_DECODES: u32 = 3;

impl Group {
    /// Runs one token through everything that a request will use, collectives included.
    pub async fn warm_up(&mut self, limit: Duration) -> Result<(), Fault> {
        let slow = || anyhow!("its warm-up took over {limit:?}; --init-timeout raises the limit");
        for step in request_steps(&self.description, vec![0], 0) {
            self.step(step, limit, slow).await?;
        }
        Ok(())
    }

    /// Answers a short greedy request, under the same `limit` for a step as a client's has.
    pub async fn probe(&mut self, limit: Duration) -> Result<(), Fault> {
        let Description { max_step_tokens, max_sequence_tokens, vocab_size, .. } = self.description;
        let tokens = PROBE_TOKENS.min(max_step_tokens).min(max_sequence_tokens - 1).max(1);
        let decodes = PROBE_DECODES.min(tokens - 1);
        let prompt = (1..=tokens - decodes).map(|token| token % vocab_size).collect();
        for step in request_steps(&self.description, prompt, decodes) {
            let results = self.step(step, limit, || hang(limit)).await?;
            for (member, step) in results.into_iter().enumerate() {
                let error = step.results.into_iter().find_map(|result| result.error);
                let outcome = error.map_or(Ok(()), |error| Err(anyhow!(error)));
                outcome.context("it cannot answer a short request").map_err(Fault::of(member))?;
            }
        }
        Ok(())
    }
}

/// The steps that admit `prompt`, run `decodes` tokens after it, and release it. It takes each pool's first pages.
fn request_steps(worker: &Description, prompt: Vec<u32>, decodes: u32) -> Vec<Step> {
    let prompt_tokens = prompt.len() as u32;
    let pages = (0..).zip(&worker.cache_groups).map(|(group, pool)| {
        let count = (prompt_tokens + decodes + pool.lookahead_tokens).div_ceil(pool.page_tokens);
        NewPages { group, first_index: 0, pages: (0..count.min(pool.pages)).collect() }
    });
    let run = |tokens, pages| Step {
        work: vec![Work { tokens, pages, ..Work::default() }],
        busiest: (worker.lanes > 0).then_some(Workload { tokens, sequences: 1 }),
        ..Step::default()
    };
    let sampling = Some(Sampling::greedy());
    let admitted = vec![Admission { tokens: prompt, prompt_tokens, sampling, ..Admission::default() }];
    let mut steps = vec![Step { admitted, ..run(prompt_tokens, pages.collect()) }];
    steps.extend((0..decodes).map(|_| run(1, Vec::new())));
    steps.push(Step { released: vec![0], ..Step::default() });
    steps
}
