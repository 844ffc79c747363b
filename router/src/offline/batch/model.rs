//! The loaded model, as the lines of a batch use it.

use std::sync::Arc;

use futures_util::future::join_all;

use crate::engine::{Delta, Usage};
use crate::error::RequestError;
use crate::launch::Service;
use crate::model_source::ModelNames;
use crate::request::{ApiRequest, PreparedRequest, Seeds};

pub struct BatchModel {
    pub service: Arc<Service>,
    pub names: ModelNames,
    pub seeds: Seeds,
}

impl BatchModel {
    /// Prepares the request of the line at `index`. The seeds do not depend on which lines were prepared earlier.
    pub fn prepare(&self, request: ApiRequest, index: u64) -> Result<Vec<PreparedRequest>, RequestError> {
        let preprocessor = &self.service.preprocessor;
        // Where there are adapters, the preprocessor looks the name up.
        if preprocessor.adapters.is_none()
            && !request.model.is_empty()
            && !self.names.contains(&request.model)
        {
            return Err(self.names.unknown(&request.model));
        }
        let has_seed = request.options.seed.or(preprocessor.defaults.seed).is_some();
        let mut prompts = preprocessor.prepare(request)?;
        if !has_seed {
            let first = self.seeds.at(index);
            let others = Seeds::new(Some(first));
            for (position, prompt) in (0..).zip(&mut prompts) {
                prompt.request.sampling.seed = if position == 0 { first } else { others.at(position) };
            }
        }
        Ok(prompts)
    }

    /// Returns the whole answer to each prompt. Each prompt waits for its own place in the queue, so a line is never
    /// too large for the queue.
    pub async fn generate(&self, prompts: Vec<PreparedRequest>) -> Result<(Vec<Delta>, Usage), RequestError> {
        let generations = self.service.engine.submit_when_free(prompts).map(async |submitted| {
            let mut generation = submitted.await?;
            Ok::<_, RequestError>((generation.collect().await?.remove(0), generation.usage()))
        });
        let mut answers = Vec::new();
        let mut total = Usage::default();
        // The error is that of the first prompt to have one, and not of the one that happens to fail first.
        for (index, outcome) in join_all(generations).await.into_iter().enumerate() {
            let (answer, usage) = outcome?;
            answers.push(Delta { index, ..answer });
            total += usage;
        }
        Ok((answers, total))
    }
}
