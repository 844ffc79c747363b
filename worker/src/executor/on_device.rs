//! The usual executor: a model running on a device, with sampling on the host.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pypto_kernels::{Device, Logits, Want};
use pypto_proto::{Description, Step, StepResult, Token, Work, WorkResult};

use super::Executor;
use super::sequence::Sequence;
use crate::sampler::Sampler;

/// An architecture, with its weights and cache on a device.
pub trait Model<D: Device> {
    /// Runs a batch, and keeps the final states of its wanted rows. It is a pass of [`Device::run`].
    fn forward(&mut self, device: &mut D, batch: &D::Batch) -> pypto_kernels::Result<()>;
    /// This rank's part of the logits, for up to [`Device::LOGIT_ROWS`] of the rows that were kept.
    fn logits(&mut self, device: &mut D, rows: Range<usize>) -> pypto_kernels::Result<&D::Rows>;
}

pub struct OnDevice<D: Device, M> {
    device: D,
    model: M,
    limits: Description,
    batch: D::Batch,
    sequences: HashMap<u64, Sequence>,
    sampler: Sampler,
}

/// A row whose logits are wanted.
struct Prediction {
    /// Index into the step's work.
    work: usize,
    /// The position of the token that it predicts.
    position: usize,
    want: Want,
}

impl<D: Device, M: Model<D>> OnDevice<D, M> {
    pub fn new(device: D, model: M, sampler: Sampler, limits: Description) -> Self {
        Self { device, model, limits, batch: D::Batch::default(), sequences: HashMap::new(), sampler }
    }

    fn apply_changes(&mut self, step: Step) -> Result<Vec<Work>> {
        for id in step.released {
            self.sequences
                .remove(&id)
                .with_context(|| format!("cannot release the unknown sequence {id}"))?;
        }
        for admission in step.admitted {
            let id = admission.sequence;
            if !admission.request_id.is_empty() {
                let (tokens, cached) = (admission.tokens.len(), admission.cached_tokens);
                tracing::info!(
                    request_id = admission.request_id,
                    "Admitted as sequence {id}, with {tokens} tokens, {cached} cached"
                );
            }
            let sequence = Sequence::admit(admission, &self.limits, &self.sampler)
                .with_context(|| format!("sequence {id}"))?;
            self.sequences.insert(id, sequence);
        }
        for work in &step.work {
            let id = work.sequence;
            let sequence =
                self.sequences.get_mut(&id).with_context(|| format!("sequence {id} is unknown"))?;
            sequence.prepare(work, &self.limits).with_context(|| format!("sequence {id}"))?;
        }
        let tokens: u64 = step.work.iter().map(|work| u64::from(work.tokens)).sum();
        ensure!(tokens <= self.limits.max_step_tokens.into(), "a step of {tokens} tokens is over the limit");
        Ok(step.work)
    }

    fn forward(&mut self, work: &[Work]) -> Result<Vec<Prediction>> {
        let (mut spans, mut rows, mut predictions) = (Vec::new(), Vec::new(), Vec::new());
        let mut first_row = 0;
        for (index, work) in work.iter().enumerate() {
            let sequence = &self.sequences[&work.sequence];
            let span = sequence.span(work.tokens as usize);
            for offset in 0..span.tokens.len() {
                let position = span.position + offset + 1;
                if sequence.needs(position) {
                    rows.push(first_row + offset);
                    predictions.push(Prediction { work: index, position, want: sequence.want(position) });
                }
            }
            first_row += span.tokens.len();
            spans.push(span);
        }
        self.device.upload(&spans, &rows, &mut self.batch)?;
        self.device.run(0, &self.batch, |device| self.model.forward(device, &self.batch))?;
        Ok(predictions)
    }

    fn predict(&mut self, predictions: &[Prediction], results: &mut [WorkResult]) -> Result<()> {
        for (first, predictions) in (0..).step_by(D::LOGIT_ROWS).zip(predictions.chunks(D::LOGIT_ROWS)) {
            let part = self.model.logits(&mut self.device, first..first + predictions.len())?;
            let wants: Vec<_> = predictions.iter().map(|prediction| prediction.want).collect();
            self.device.read_logits(part, self.limits.vocab_size as usize, &wants, |row, logits| {
                let Prediction { work, position, .. } = predictions[row];
                let result = &mut results[work];
                let sequence = self.sequences.get_mut(&result.sequence).expect("the step was checked");
                choose(&mut self.sampler, sequence, position, logits, result);
            })?;
        }
        Ok(self.device.finish()?)
    }

    /// Every rank needs the sampled tokens for its next step, which may be waiting already.
    fn append_sampled(&mut self, results: &[WorkResult]) -> Result<()> {
        const NONE: u32 = u32::MAX;
        let mut tokens: Vec<_> =
            results.iter().map(|result| result.sampled.first().map_or(NONE, |token| token.id)).collect();
        // Only the first rank follows grammars. Anything else, ranks with the same logits draw alike.
        let has_grammar = |result: &WorkResult| self.sequences[&result.sequence].chooser.has_grammar();
        if !D::EVERY_RANK_SAMPLES || results.iter().any(has_grammar) {
            self.device.broadcast(&mut tokens)?;
        }
        for (result, token) in results.iter().zip(tokens).filter(|(_, token)| *token != NONE) {
            self.sequences.get_mut(&result.sequence).expect("the step was checked").push(token);
        }
        Ok(())
    }
}

/// Adds the token at `position` to `result`: scored if the sequence has it, and sampled if not.
fn choose(
    sampler: &mut Sampler,
    sequence: &mut Sequence,
    position: usize,
    logits: Logits,
    result: &mut WorkResult,
) {
    let (known, (best, peak)) = (sequence.token(position), logits.best[0]);
    if !peak.is_finite() {
        result.error = Some("the model computed NaN or infinity; its weights may be damaged".into());
    }
    // A failed sequence still gets a token, since its next step may be on its way.
    let token = if result.error.is_some() || sequence.want(position) == Want::Best(1) {
        Token { id: best, ..Token::default() }
    } else if let Some(all) = logits.all {
        sampler.logits_mut().copy_from_slice(all);
        match known {
            Some(token) => sampler.score(&sequence.chooser, token),
            None => sampler.sample(&mut sequence.chooser, position).unwrap_or_else(|error| {
                result.error = Some(error);
                Token::default()
            }),
        }
    } else {
        sampler.sample_among(logits.best, &sequence.chooser, position)
    };
    if known.is_some() { &mut result.scored_prompt } else { &mut result.sampled }.push(token);
}

impl<D: Device, M: Model<D>> Executor for OnDevice<D, M> {
    fn step(&mut self, step: Step) -> Result<StepResult> {
        self.device.set_deadline(Instant::now() + Duration::from_millis(step.timeout_ms));
        self.sampler.begin_step(Duration::from_millis(step.timeout_ms));
        let work = self.apply_changes(step)?;
        if work.is_empty() {
            return Ok(StepResult::default());
        }
        let predictions = self.forward(&work)?;
        let advance = |work: &Work| {
            let sequence = self.sequences.get_mut(&work.sequence).expect("the step was checked");
            let computed_tokens = sequence.advance(work.tokens as usize) as u32;
            WorkResult { sequence: work.sequence, computed_tokens, ..WorkResult::default() }
        };
        let mut results: Vec<_> = work.iter().map(advance).collect();
        self.predict(&predictions, &mut results)?;
        self.append_sampled(&results)?;
        Ok(if self.device.share().leads() { StepResult { results } } else { StepResult::default() })
    }
}
