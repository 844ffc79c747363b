//! Hyper-connections: how a sublayer's input is read from the streams, and its output written to them.

use crate::Result;
use crate::cpu::isa::math::{add, add_scaled, dot};
use crate::cpu::isa::tile::{LANES, Lanes};
use crate::cpu::isa::{Simd, vectorised};
use crate::cpu::norm::Norm;
use crate::cpu::runtime::disjoint::Disjoint;
use crate::cpu::runtime::thread_pool::ThreadPool;
use crate::cpu::{Cpu, Rows};
use crate::ops::Device;
use crate::ops::deepseek_v4::{HyperConnectionWeights, Shape};

pub struct HyperConnection {
    /// This matrix has a row, as wide as all the streams, for each value of `base`.
    mix: Vec<Lanes>,
    base: Vec<f32>,
    scales: Vec<f32>,
}

impl HyperConnection {
    pub(super) fn load(
        HyperConnectionWeights { mix, base, scales }: &HyperConnectionWeights,
    ) -> Result<Self> {
        let mut rows = vec![[0.0; LANES]; mix.rows * mix.columns / LANES];
        mix.read_floats(0, rows.as_flattened_mut())?;
        Ok(Self { mix: rows, base: base.clone(), scales: scales.clone() })
    }

    /// Computes one token's factors: for reading each stream, for writing each, and from each to each.
    #[inline(always)]
    fn factors(&self, simd: impl Simd, shape: &Shape, streams: &[Lanes], out: &mut [f32]) {
        let count = shape.streams;
        let epsilon = shape.stream_epsilon;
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
                for value in &mut *row {
                    *value = (*value - peak).exp();
                }
            }
            let sum: f32 = row.iter().sum();
            for value in row {
                *value = if round == 0 { *value / sum + epsilon } else { *value / (sum + epsilon) };
            }
        }
        for column in 0..side {
            let sum: f32 = square[column..].iter().step_by(side).sum();
            for value in square[column..].iter_mut().step_by(side) {
                *value /= sum + epsilon;
            }
        }
    }
}

pub struct Streams {
    count: usize,
    /// Each token's streams, one row after another.
    rows: Rows,
    spare: Rows,
    /// Each token's mixing factors, as the last read left them.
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

    pub fn fill(&mut self, pool: &mut ThreadPool, rows: &Rows) {
        let token_blocks = self.token_blocks();
        pool.run_chunks(self.rows.resize(rows.len() * self.count), token_blocks, |token, streams| {
            for stream in streams.chunks_exact_mut(rows.blocks()) {
                stream.copy_from_slice(rows.row(token));
            }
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
        cpu.pool.run_chunks(self.rows.all_mut(), added.blocks(), |row, stream| {
            add(stream, added.row(row / count));
        });
        Ok(())
    }

    pub fn read(
        &mut self,
        simd: impl Simd,
        pool: &mut ThreadPool,
        shape: &Shape,
        connection: &HyperConnection,
        out: &mut Rows,
    ) {
        let tokens = self.tokens();
        let blocks = self.token_blocks();
        let width = self.token_factors();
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

    pub fn write(&mut self, simd: impl Simd, pool: &mut ThreadPool, output: &Rows) {
        let count = self.count;
        let blocks = self.token_blocks();
        let width = self.token_factors();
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
