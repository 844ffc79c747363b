//! RoPE as DeepSeek V4 has it: neighbouring pairs, among the last values of a vector.

use crate::Rotary;
use crate::cpu::pool::Pool;

const TASK_ROWS: usize = 16;

/// Sine and cosine.
type Turn = (f32, f32);

/// The turn of each pair, for each row of a batch.
pub struct Angles {
    frequencies: Vec<f32>,
    turns: Vec<Turn>,
}

impl Angles {
    pub fn new(rotary: &Rotary) -> Self {
        Self { frequencies: rotary.frequencies.clone(), turns: Vec::new() }
    }

    pub fn fill(&mut self, pool: &mut Pool, positions: &[usize]) {
        let pairs = self.frequencies.len();
        self.turns.resize(positions.len() * pairs, (0.0, 1.0));
        pool.run_chunks(&mut self.turns, TASK_ROWS * pairs, |task, rows| {
            for (row, &position) in rows.chunks_exact_mut(pairs).zip(&positions[task * TASK_ROWS..]) {
                row.iter_mut()
                    .zip(turns(&self.frequencies, position))
                    .for_each(|(place, turn)| *place = turn);
            }
        });
    }

    pub fn rotate(&self, row: usize, values: &mut [f32]) {
        turn(values, self.row(row).iter().copied());
    }

    pub fn rotate_back(&self, row: usize, values: &mut [f32]) {
        turn(values, self.row(row).iter().map(|&(sin, cos)| (-sin, cos)));
    }

    /// For a position that need not be in the batch.
    pub fn rotate_to(&self, position: usize, values: &mut [f32]) {
        turn(values, turns(&self.frequencies, position));
    }

    fn row(&self, row: usize) -> &[Turn] {
        &self.turns[row * self.frequencies.len()..][..self.frequencies.len()]
    }
}

fn turns(frequencies: &[f32], position: usize) -> impl ExactSizeIterator<Item = Turn> {
    frequencies.iter().map(move |frequency| (position as f32 * frequency).sin_cos())
}

fn turn(values: &mut [f32], turns: impl ExactSizeIterator<Item = Turn>) {
    let first = values.len() - 2 * turns.len();
    for (pair, (sin, cos)) in values[first..].as_chunks_mut().0.iter_mut().zip(turns) {
        let [u, v] = *pair;
        *pair = [u * cos - v * sin, u * sin + v * cos];
    }
}
