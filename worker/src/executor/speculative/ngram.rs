//! Prompt look-up, which drafts without a model. Text often repeats itself, so it may go on as it did before.

use std::ops::RangeInclusive;

use super::Proposer;
use crate::executor::sequence::Sequence;

pub struct NgramProposer {
    /// This many of a sequence's last tokens must match.
    pub matching: RangeInclusive<usize>,
}

impl Proposer for NgramProposer {
    fn before_step(&mut self, sequence: &mut Sequence, count: usize) {
        for token in look_up(sequence.tokens(), self.matching.clone(), count) {
            sequence.push_draft(token);
        }
    }
}

/// Returns up to `count` tokens that followed an earlier occurrence of the last few `tokens`. The longest match
/// wins, and then the latest. A draft that reaches the end goes round again, as a loop in the text would.
fn look_up(tokens: &[u32], matching: RangeInclusive<usize>, count: usize) -> Vec<u32> {
    let mut best = None;
    let mut needed = *matching.start();
    for end in (1..tokens.len()).rev() {
        let backwards = tokens[..end].iter().rev().zip(tokens.iter().rev());
        let matched = backwards.take(*matching.end()).take_while(|(earlier, last)| earlier == last).count();
        if matched >= needed {
            best = Some(end);
            needed = matched + 1;
        }
        if needed > *matching.end() {
            break;
        }
    }
    best.map_or(Vec::new(), |end| tokens[end..].iter().copied().cycle().take(count).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        let tokens = [1, 2, 3, 7, 8, 2, 3, 9, 1, 2, 3];
        assert_eq!(look_up(&tokens, 1..=3, 2), [7, 8]);
        assert_eq!(look_up(&tokens, 1..=2, 2), [9, 1]);
        assert_eq!(look_up(&tokens, 4..=5, 2), [0; 0]);
        assert_eq!(look_up(&[5, 6, 5, 6], 2..=2, 5), [5, 6, 5, 6, 5]);
        assert_eq!(look_up(&[5], 1..=2, 5), [0; 0]);
    }
}
