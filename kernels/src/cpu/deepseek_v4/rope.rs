//! RoPE as DeepSeek V4 has it: neighbouring pairs, among the last values of a vector.

use crate::cpu::runtime::thread_pool::ThreadPool;
use crate::ops::attention::Rotary;

const TASK_ROWS: usize = 16;

/// The sine and cosine of an angle.
type SinCos = (f32, f32);

/// The rotation of each pair, for each row of a batch.
pub struct Angles {
    frequencies: Vec<f32>,
    rotations: Vec<SinCos>,
}

impl Angles {
    pub fn new(rotary: &Rotary) -> Self {
        Self { frequencies: rotary.frequencies.clone(), rotations: Vec::new() }
    }

    pub fn fill(&mut self, pool: &mut ThreadPool, positions: &[usize]) {
        let pairs = self.frequencies.len();
        self.rotations.resize(positions.len() * pairs, (0.0, 1.0));
        pool.run_chunks(&mut self.rotations, TASK_ROWS * pairs, |task, rows| {
            for (row, &position) in rows.chunks_exact_mut(pairs).zip(&positions[task * TASK_ROWS..]) {
                for (place, rotation) in row.iter_mut().zip(rotations(&self.frequencies, position)) {
                    *place = rotation;
                }
            }
        });
    }

    pub fn rotate(&self, row: usize, values: &mut [f32]) {
        rotate_pairs(values, self.row(row).iter().copied());
    }

    pub fn rotate_back(&self, row: usize, values: &mut [f32]) {
        rotate_pairs(values, self.row(row).iter().map(|&(sin, cos)| (-sin, cos)));
    }

    /// Rotates `values` to a position that need not be in the batch.
    pub fn rotate_to(&self, position: usize, values: &mut [f32]) {
        rotate_pairs(values, rotations(&self.frequencies, position));
    }

    fn row(&self, row: usize) -> &[SinCos] {
        &self.rotations[row * self.frequencies.len()..][..self.frequencies.len()]
    }
}

fn rotations(frequencies: &[f32], position: usize) -> impl ExactSizeIterator<Item = SinCos> {
    frequencies.iter().map(move |frequency| (position as f32 * frequency).sin_cos())
}

fn rotate_pairs(values: &mut [f32], rotations: impl ExactSizeIterator<Item = SinCos>) {
    let first = values.len() - 2 * rotations.len();
    for (pair, (sin, cos)) in values[first..].as_chunks_mut().0.iter_mut().zip(rotations) {
        let [u, v] = *pair;
        *pair = [u * cos - v * sin, u * sin + v * cos];
    }
}
