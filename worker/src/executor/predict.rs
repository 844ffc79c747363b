//! From a step's logits to its tokens, on every rank.
//!
//! Drafts are checked by sampling as if there were none, row by row, for as long as each token turns out to be
//! the one that was guessed. So they can change how fast tokens come, but never which.

use std::ops::Range;

use anyhow::Result;
use pypto_kernels::{Device, Logits, Want};
use pypto_proto::{Token, WorkResult};

use super::on_device::{Model, OnDevice};
use super::sequence::Sequence;
use crate::sampler::Sampler;

/// A row whose logits are wanted.
pub struct Prediction {
    /// Index into the step's work.
    pub work: usize,
    /// The position of the token that it predicts.
    pub position: usize,
    pub want: Want,
}

impl<D: Device, M: Model<D>> OnDevice<D, M> {
    pub(super) fn predict(&mut self, predictions: &[Prediction], results: &mut [WorkResult]) -> Result<()> {
        // Only the first rank reads the text. Otherwise, ranks with the same logits draw alike.
        let reads_text = |result: &WorkResult| self.sequences[result.sequence].chooser.reads_text();
        let first_decides = !D::EVERY_RANK_SAMPLES || results.iter().any(reads_text);
        let samples = !first_decides || self.device.share().leads();

        let wants: Vec<_> = predictions.iter().map(|prediction| prediction.want).collect();
        let vocab = self.limits.vocab_size as usize;
        read_logits(&mut self.device, &mut self.model, M::logits, vocab, &wants, |row, logits| {
            let Prediction { work, position, .. } = predictions[row];
            let result = &mut results[work];
            let sequence = &mut self.sequences[result.sequence];
            // Rows that follow a wrong guess are beyond the cursor.
            if samples && position <= sequence.computed() {
                choose(&mut self.sampler, sequence, position, logits, result);
            }
        })?;
        if first_decides {
            self.share_sampled(results)?;
        }
        results.iter().for_each(|result| self.sequences[result.sequence].end_step());
        Ok(())
    }

    /// Every rank needs the sampled tokens for its next step, which may be waiting already.
    fn share_sampled(&mut self, results: &[WorkResult]) -> Result<()> {
        const NONE: u32 = u32::MAX;
        let most = self.limits.max_drafts as usize + 1;
        let mut tokens = vec![NONE; results.len() * most];
        for (places, result) in tokens.chunks_mut(most).zip(results) {
            places.iter_mut().zip(&result.sampled).for_each(|(place, token)| *place = token.id);
        }
        self.device.broadcast(&mut tokens)?;
        if !self.device.share().leads() {
            for (tokens, result) in tokens.chunks(most).zip(results) {
                let sequence = &mut self.sequences[result.sequence];
                tokens.iter().filter(|&&token| token != NONE).for_each(|&token| sequence.push(token));
            }
        }
        Ok(())
    }
}

/// [`Model::logits`] or [`Model::draft_logits`].
type Head<D, M> =
    for<'a> fn(&'a mut M, &mut D, Range<usize>) -> pypto_kernels::Result<&'a <D as Device>::Rows>;

/// Calls `read` with the number and logits of each row that the last pass kept, a few rows at a time.
pub fn read_logits<D: Device, M>(
    device: &mut D,
    model: &mut M,
    head: Head<D, M>,
    vocab: usize,
    wants: &[Want],
    mut read: impl FnMut(usize, Logits),
) -> Result<()> {
    for (first, wants) in (0..).step_by(D::LOGIT_ROWS).zip(wants.chunks(D::LOGIT_ROWS)) {
        let part = head(model, device, first..first + wants.len())?;
        device.read_logits(part, vocab, wants, |row, logits| read(first + row, logits))?;
    }
    Ok(())
}

/// Adds the token at `position` to `result`: scored if the sequence has it, and sampled if not.
pub fn choose(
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
    let given = known.or(sequence.chooser.forced());
    // A failed sequence still gets a token, since its next step may be on its way.
    let token = if result.error.is_some() || sequence.want(position) == Want::Best(1) {
        Token { id: given.unwrap_or(best), ..Token::default() }
    } else if let Some(all) = logits.all {
        sampler.logits_mut().copy_from_slice(all);
        match given {
            Some(token) => sampler.score(&sequence.chooser, token),
            None => match sampler.sample(&sequence.chooser, position) {
                Ok(Some(token)) => token,
                // Its mask is late. The rows after this one are beyond the cursor, so they are not used either.
                Ok(None) => return,
                Err(error) => {
                    result.error = Some(error);
                    Token::default()
                }
            },
        }
    } else if let Some(id) = given {
        Token { id, ..Token::default() }
    } else {
        sampler.sample_among(logits.best, &sequence.chooser, position)
    };
    if known.is_none() {
        sequence.push(token.id);
    }
    if known.is_some() { &mut result.scored_prompt } else { &mut result.sampled }.push(token);
}
