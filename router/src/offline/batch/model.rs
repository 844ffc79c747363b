//! The loaded model, as the lines of a batch use it.

use std::sync::Arc;

use futures_util::future::join_all;

use crate::engine::{Delta, Usage};
use crate::error::RequestError;
use crate::launch::{ModelNames, Service};
use crate::request::{Ask, Prepared, Seeds};

pub struct Model {
    pub service: Arc<Service>,
    pub names: ModelNames,
    pub seeds: Seeds,
}

impl Model {
    /// Prepares the ask of the line at `index`. Its seeds do not depend on which lines were prepared before it.
    pub fn prepare(&self, ask: Ask, index: u64) -> Result<Vec<Prepared>, RequestError> {
        let intake = &self.service.intake;
        // Where there are adapters, the intake looks the name up.
        if intake.adapters.is_none() && !ask.model.is_empty() && !self.names.contains(&ask.model) {
            return Err(self.names.unknown(&ask.model));
        }
        let has_seed = ask.options.seed.or(intake.defaults.seed).is_some();
        let mut prompts = intake.prepare(ask)?;
        if !has_seed {
            let first = self.seeds.at(index);
            let others = Seeds::new(Some(first));
            for (place, prompt) in (0..).zip(&mut prompts) {
                prompt.request.sampling.seed = if place == 0 { first } else { others.at(place) };
            }
        }
        Ok(prompts)
    }

    /// The whole answer to each prompt. Each waits for a place of its own, so a line is never too large for the queue.
    pub async fn generate(&self, prompts: Vec<Prepared>) -> Result<(Vec<Delta>, Usage), RequestError> {
        let generations = self.service.engine.submit_when_free(prompts).map(async |submitted| {
            let mut generation = submitted.await?;
            Ok::<_, RequestError>((generation.collect().await?.remove(0), generation.usage()))
        });
        let (mut answers, mut total) = (Vec::new(), Usage::default());
        // The error is that of the first prompt to have one, and not of the one that happens to fail first.
        for (index, outcome) in join_all(generations).await.into_iter().enumerate() {
            let (answer, usage) = outcome?;
            answers.push(Delta { index, ..answer });
            total += usage;
        }
        Ok((answers, total))
    }
}
