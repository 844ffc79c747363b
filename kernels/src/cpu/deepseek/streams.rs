//! Hyper-connections: how a sublayer's input is read from the streams, and its output written to them.

use crate::cpu::disjoint::Disjoint;
use crate::cpu::isa::{Simd, vectorised};
use crate::cpu::math::{add_scaled, dot};
use crate::cpu::norm::Norm;
use crate::cpu::pool::Pool;
use crate::cpu::tile::{LANES, Lanes};
use crate::cpu::{Cpu, Rows};
use crate::deepseek::{ConnectionWeights, Shape};
use crate::{Device, Result};

pub struct Connection {
    /// A row as wide as all the streams for each of `base`.
    mix: Vec<Lanes>,
    base: Vec<f32>,
    scales: Vec<f32>,
}

impl Connection {
    pub(super) fn load(ConnectionWeights { mix, base, scales }: &ConnectionWeights) -> Result<Self> {
        let mut rows = vec![[0.0; LANES]; mix.rows * mix.columns / LANES];
        mix.read_floats(0, rows.as_flattened_mut())?;
        Ok(Self { mix: rows, base: base.clone(), scales: scales.clone() })
    }

    /// One token's factors: for reading each stream, for writing each, and from each to each.
    #[inline(always)]
    fn factors(&self, simd: impl Simd, shape: &Shape, streams: &[Lanes], out: &mut [f32]) {
        let (count, epsilon) = (shape.streams, shape.stream_epsilon);
        let mean_square = dot(simd, streams, streams) / (count * shape.hidden) as f32;
        let inverse = (mean_square + shape.norm_epsilon).sqrt().recip();
        for (index, row) in self.mix.chunks_exact(streams.len()).enumerate() {
            let part = (index / count).min(2);
            let value = self.scales[part] * inverse * dot(simd, row, streams) + self.base[index];
            let sigmoid = || (1.0 + (-value).exp()).recip();
            out[index] = match part {
                0 => sigmoid() + epsilon,
                1 => 2.0 * sigmoid(),
                _ => value,
            };
        }
        if self.base.len() > count {
            sinkhorn(&mut out[2 * count..], count, shape.sinkhorn_rounds, epsilon);
        }
    }
}

/// Turns a square of scores into one whose rows and columns each sum to about 1.
fn sinkhorn(square: &mut [f32], side: usize, rounds: usize, epsilon: f32) {
    for round in 0..rounds {
        for row in square.chunks_exact_mut(side) {
            if round == 0 {
                let peak = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                row.iter_mut().for_each(|value| *value = (*value - peak).exp());
            }
            let sum: f32 = row.iter().sum();
            for value in row {
                *value = if round == 0 { *value / sum + epsilon } else { *value / (sum + epsilon) };
            }
        }
        for column in 0..side {
            let sum: f32 = square[column..].iter().step_by(side).sum();
            square[column..].iter_mut().step_by(side).for_each(|value| *value /= sum + epsilon);
        }
    }
}

pub struct Streams {
    count: usize,
    /// Each token's streams, one row after another.
    rows: Rows,
    spare: Rows,
    /// For each token, from the last read.
    factors: Vec<f32>,
}

impl Streams {
    pub fn new(cpu: &mut Cpu, shape: &Shape, tokens: usize) -> Result<Self> {
        let mut rows = || cpu.new_rows(tokens * shape.streams, shape.hidden);
        Ok(Self { count: shape.streams, rows: rows()?, spare: rows()?, factors: Vec::new() })
    }

    fn tokens(&self) -> usize {
        self.rows.len() / self.count
    }

    fn token_blocks(&self) -> usize {
        self.count * self.rows.blocks()
    }

    fn token_factors(&self) -> usize {
        (2 + self.count) * self.count
    }

    pub fn fill(&mut self, pool: &mut Pool, rows: &Rows) {
        let token_blocks = self.token_blocks();
        pool.run_chunks(self.rows.resize(rows.len() * self.count), token_blocks, |token, streams| {
            streams
                .chunks_exact_mut(rows.blocks())
                .for_each(|stream| stream.copy_from_slice(rows.row(token)));
        });
    }

    pub fn keep(&mut self, tokens: &[usize]) {
        self.rows.keep(tokens, self.count);
    }

    pub fn project(
        &mut self,
        cpu: &mut Cpu,
        norm: &Norm,
        linear: &<Cpu as Device>::Linear,
        added: &Rows,
    ) -> Result<()> {
        cpu.add_norm(norm, &mut self.rows, None, &mut self.spare)?;
        cpu.linear(linear, &self.spare, &mut self.rows)?;
        let count = self.count;
        cpu.pool.run_chunks(self.rows.resize(self.rows.len()), added.blocks(), |row, stream| {
            let terms = added.values(row / count);
            stream.as_flattened_mut().iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        });
        Ok(())
    }

    pub fn read(
        &mut self,
        simd: impl Simd,
        pool: &mut Pool,
        shape: &Shape,
        connection: &Connection,
        out: &mut Rows,
    ) {
        let (tokens, blocks, width) = (self.tokens(), self.token_blocks(), self.token_factors());
        self.factors.resize(tokens * width, 0.0);
        let factors = Disjoint::new(&mut self.factors);
        pool.run_chunks(out.resize(tokens), self.rows.blocks(), |token, out| {
            // SAFETY: each task has its own token.
            let factors = unsafe { factors.part(token * width, width) };
            let streams = &self.rows.all()[token * blocks..][..blocks];
            vectorised!(simd, {
                connection.factors(simd, shape, streams, factors);
                out.fill([0.0; LANES]);
                for (stream, &factor) in streams.chunks_exact(out.len()).zip(&*factors) {
                    add_scaled(simd, out, factor, stream);
                }
            });
        });
    }

    pub fn write(&mut self, simd: impl Simd, pool: &mut Pool, output: &Rows) {
        let (count, blocks, width) = (self.count, self.token_blocks(), self.token_factors());
        pool.run_chunks(self.spare.resize(self.rows.len()), blocks, |token, streams| {
            let (written, mixed) = self.factors[token * width..][count..width].split_at(count);
            vectorised!(simd, {
                for (to, stream) in streams.chunks_exact_mut(output.blocks()).enumerate() {
                    stream.fill([0.0; LANES]);
                    add_scaled(simd, stream, written[to], output.row(token));
                    for from in 0..count {
                        add_scaled(
                            simd,
                            stream,
                            mixed[from * count + to],
                            self.rows.row(token * count + from),
                        );
                    }
                }
            });
        });
        std::mem::swap(&mut self.rows, &mut self.spare);
    }
}
