//! From a batch's logits to its tokens, on every rank.
//!
//! Drafts are verified by sampling as if there were none, row by row, for as long as each token turns out to be
//! the one that was drafted. So they can change how fast tokens come, but never which.

use anyhow::Result;
use pypto_kernels::ops::device::{Logits, Want};
use pypto_proto::sequence_failure::Kind;
use pypto_proto::{SequenceFailure, Token, WorkResult};

use super::Forward;
use super::sequence::Sequence;
use super::sequences::{Chunk, Sequences};
use crate::sampler::Sampler;

/// A row whose logits are wanted.
pub struct Prediction {
    /// The index of the row's chunk in the batch.
    pub chunk: usize,
    /// The position of the token that the row predicts.
    pub position: usize,
    pub want: Want,
}

/// Scores or samples the token of each prediction. Returns a result for each of `chunks`.
pub fn sample_batch(
    forward: &mut dyn Forward,
    sampler: &mut Sampler,
    sequences: &mut Sequences,
    chunks: &[Chunk],
    predictions: &[Prediction],
    max_drafts: u32,
) -> Result<Vec<WorkResult>> {
    // Only the first rank follows grammars. Without any, ranks that have the same logits draw the same tokens.
    let reads_text = |chunk: &Chunk| sequences[chunk.sequence].chooser.reads_text();
    let first_rank_decides = !forward.every_rank_samples() || chunks.iter().any(reads_text);
    let samples = !first_rank_decides || forward.is_first_rank();

    let result = |chunk: &Chunk| WorkResult {
        sequence: chunk.sequence,
        drafted: chunk.drafts as u32,
        ..WorkResult::default()
    };
    let mut results: Vec<_> = chunks.iter().map(result).collect();
    let wants: Vec<_> = predictions.iter().map(|prediction| prediction.want).collect();
    forward.read_logits(&wants, &mut |row, logits| {
        let Prediction { chunk, position, .. } = predictions[row];
        let result = &mut results[chunk];
        let sequence = &mut sequences[result.sequence];
        // Rows that follow a rejected draft are beyond the cursor.
        if samples && position <= sequence.computed() {
            sample_row(sampler, sequence, position, logits, result);
        }
    })?;
    if first_rank_decides {
        broadcast_sampled(forward, sequences, &results, max_drafts as usize + 1)?;
    }
    for result in &mut results {
        let sequence = &mut sequences[result.sequence];
        sequence.end_step();
        result.computed_tokens = sequence.computed() as u32;
    }
    Ok(results)
}

/// Every rank needs the sampled tokens for its next step, which may be waiting already. A result has `most` of them.
fn broadcast_sampled(
    forward: &mut dyn Forward,
    sequences: &mut Sequences,
    results: &[WorkResult],
    most: usize,
) -> Result<()> {
    const NONE: u32 = u32::MAX;
    let mut tokens = vec![NONE; results.len() * most];
    for (places, result) in tokens.chunks_mut(most).zip(results) {
        for (place, token) in places.iter_mut().zip(&result.sampled) {
            *place = token.id;
        }
    }
    forward.broadcast(&mut tokens)?;
    if !forward.is_first_rank() {
        for (tokens, result) in tokens.chunks(most).zip(results) {
            for &token in tokens.iter().filter(|&&token| token != NONE) {
                sequences[result.sequence].push(token);
            }
        }
    }
    Ok(())
}

/// Adds the token at `position` to `result`: scored if the sequence has it, and sampled if not.
fn sample_row(
    sampler: &mut Sampler,
    sequence: &mut Sequence,
    position: usize,
    logits: Logits,
    result: &mut WorkResult,
) {
    let (best, peak) = logits.best[0];
    if !peak.is_finite() {
        let message = "the model computed NaN or infinity; its weights may be damaged".into();
        result.failure = Some(SequenceFailure { kind: Kind::Model.into(), message });
    }
    let known = sequence.token(position);
    let given = known.or(sequence.chooser.forced());
    // A failed sequence still gets a token, since its next step may be on its way.
    let token = if result.failure.is_some() || sequence.want(position) == Want::Best(1) {
        Token { id: given.unwrap_or(best), ..Token::default() }
    } else if let Some(all) = logits.all {
        sampler.logits_mut().copy_from_slice(all);
        match given {
            Some(token) => sampler.score(&sequence.chooser, token),
            None => match sampler.sample(&sequence.chooser, position) {
                Ok(Some(token)) => token,
                // The grammar's mask is late. The rows after this one are beyond the cursor, so they are not used either.
                Ok(None) => return,
                Err(failure) => {
                    result.failure = Some(failure);
                    Token::default()
                }
            },
        }
    } else if let Some(id) = given {
        Token { id, ..Token::default() }
    } else {
        sampler.sample_among(logits.best, &sequence.chooser, position)
    };
    if known.is_some() {
        result.scored_prompt.push(token);
    } else {
        sequence.push(token.id);
        result.sampled.push(token);
    }
}
