//! Runs the largest steps that the limits allow, so that a ring that is too small shows at start-up and
//! not under load. Every row reads and writes the scratch page alone.

use anyhow::{Context, Result};
use pypto_common::OrRefuse;
use pypto_kernels::{Span, simpler};

use super::batch::windows;
use super::programs::Programs;
use crate::budget::Limits;

pub fn warm_up(programs: &mut Programs, limits: &Limits, advancing: impl Fn()) -> Result<()> {
    let context = limits.sequence_tokens as usize;
    let tokens = vec![0; context];
    let pages = [vec![programs.state.scratch_page; context.div_ceil(limits.page_tokens as usize)]];
    for chunks in worst_steps(limits.sequences as usize, limits.step_tokens as usize, context) {
        let span = |&len: &usize| Span { tokens: &tokens[..len], position: context - len, pages: &pages };
        let mut run = || {
            programs.forward(&Vec::from_iter(chunks.iter().map(span)))?;
            programs.best(chunks.len(), 1)?;
            programs.best(chunks.len(), programs.dimensions.top_k.min(programs.dimensions.vocab)).map(drop)
        };
        let (rows, total) = (chunks.len(), chunks.iter().sum::<usize>());
        let outcome = run().with_context(|| {
            format!(
                "warming up with {total} tokens in {rows} rows, as --max-num-batched-tokens and --max-num-seqs allow"
            )
        });
        match &outcome {
            Err(error) if is_a_small_ring(error) => outcome.or_refuse()?,
            _ => outcome?,
        }
        advancing();
    }
    Ok(())
}

fn is_a_small_ring(error: &anyhow::Error) -> bool {
    error.downcast_ref::<simpler::Error>().and_then(simpler::Error::exhausted).is_some()
}

/// Each run's chunk lengths, which are alike in all its rows. Prefill has a path of its own for one row.
/// Then come the most windows in all, the most rows, and the fullest decode.
fn worst_steps(sequences: usize, step_tokens: usize, context: usize) -> Vec<Vec<usize>> {
    let chunk = |rows: usize| (step_tokens / rows).min(context);
    let most_rows = sequences.min(step_tokens / 2).max(1);
    let busiest = (2..=most_rows).max_by_key(|&rows| rows * windows(chunk(rows))).unwrap_or(1);
    let mut steps = Vec::from([1, busiest, most_rows].map(|rows| vec![chunk(rows); rows]));
    steps.push(vec![1; sequences.min(step_tokens)]);
    steps.dedup();
    steps
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_worst_steps_fill_each_limit_and_pass_none() {
        assert_eq!(worst_steps(3, 300, 999), [vec![300], vec![150; 2], vec![100; 3], vec![1; 3]]);
        assert_eq!(worst_steps(2, 100, 7), [vec![7], vec![7; 2], vec![1; 2]]);
        assert_eq!(worst_steps(16, 1, 100), [[1]]);
    }
}
