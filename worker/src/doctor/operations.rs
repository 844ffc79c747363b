//! A dense model's operations on made-up numbers, written once for any device. The sizes are those of
//! one of eight ranks of Qwen3-14B, and attention also has those of the whole model.

use std::sync::Arc;
use std::time::{Duration, Instant};

use half::bf16;
use pypto_kernels::{
    Attention, CacheShape, Decoding, Device, Element, Heads, Matrix, Precision, Result, Rotary, Span, Want,
};

const HIDDEN: usize = 5120;
const INNER: usize = 2176;
const HEAD_DIM: usize = 128;
const PAGE_TOKENS: usize = 128;
const VOCAB: usize = 151_936 / 8;
/// No multiple of any tile.
const ROWS: usize = 19;

/// The tokens of three sequences in each step: prefill across a page, a mixed step, then decode.
const STEPS: [[usize; 3]; 5] = [[126, 1, 9], [5, 1, 3], [1; 3], [1; 3], [1; 3]];
const SEQUENCE_TOKENS: usize = 2 * PAGE_TOKENS;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Embedding,
    AddNorm,
    Linear(Precision),
    Gated(Precision),
    /// With head norms, rotation and the cache write, for this many key-value heads.
    Attention(usize),
    Picks,
}

pub struct Outcome {
    pub values: Vec<f32>,
    /// Of a run that was not the first, and its wait.
    pub time: Duration,
}

impl Operation {
    pub const ALL: [Self; 8] = [
        Self::Embedding,
        Self::AddNorm,
        Self::Linear(Precision::Bfloat16),
        Self::Linear(Precision::Int8),
        Self::Gated(Precision::Bfloat16),
        Self::Attention(1),
        Self::Attention(8),
        Self::Picks,
    ];

    pub fn name(self) -> String {
        let lowercase = |precision| format!("{precision:?}").to_lowercase();
        match self {
            Self::Embedding => "embedding".into(),
            Self::AddNorm => "add and norm".into(),
            Self::Linear(precision) => format!("{} linear", lowercase(precision)),
            Self::Gated(precision) => format!("{} gated linear", lowercase(precision)),
            Self::Attention(heads) => format!("attention, {}/{heads} heads", 5 * heads),
            Self::Picks => "best logits".into(),
        }
    }

    /// For [`super::difference`]. Rounding to BF16 once gives 0.002, and quantizing both operands 0.006.
    pub fn tolerance(self) -> f32 {
        match self {
            Self::Embedding | Self::Picks => 0.0,
            Self::AddNorm | Self::Linear(Precision::Bfloat16) => 0.01,
            _ => 0.02,
        }
    }

    /// The reference keeps everything in `f32`.
    pub fn run<D: Device>(self, device: &mut D, is_reference: bool) -> Result<Outcome> {
        let stored = |precision| if is_reference { Precision::Float32 } else { precision };
        let mut bench = Bench { device, batch: D::Batch::default(), float: stored(Precision::Bfloat16) };
        match self {
            Self::Embedding => bench.embedding(),
            Self::AddNorm => bench.add_norm(),
            Self::Linear(precision) => {
                let layer = bench.device.load_linear(&[noise(1, HIDDEN, INNER, 0.02)], stored(precision))?;
                bench.linear(&layer, INNER, HIDDEN)
            }
            Self::Gated(precision) => {
                let [gate, up] = [1, 2].map(|seed| noise(seed, INNER, HIDDEN, 0.05));
                let layer = bench.device.load_gated(&gate, &up, stored(precision))?;
                bench.linear(&layer, HIDDEN, INNER)
            }
            Self::Attention(key_value) => {
                bench.attention(Heads { query: 5 * key_value, key_value, dim: HEAD_DIM })
            }
            Self::Picks => bench.picks(),
        }
    }
}

/// The same numbers every time, spread evenly within `bound` of zero.
pub fn uniform(seed: u64, bound: f32) -> impl Iterator<Item = f32> {
    let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    let value = move |state: u64| ((state >> 40) as f32 / (1 << 23) as f32 - 1.0) * bound;
    std::iter::successors(Some(seed), next).skip(2).map(value)
}

pub fn matrix(rows: usize, columns: usize, values: impl Iterator<Item = f32>) -> Matrix {
    let bytes: Vec<_> = values.take(rows * columns).flat_map(bf16_bytes).collect();
    Matrix {
        rows,
        columns,
        element: Element::Bf16,
        storage: Arc::new(bytes),
        scales: None,
        bias: None,
        calibration: None,
    }
}

/// It repeats, which is quicker to make. The period is a prime, so no mistake in a layout can hide in it.
pub fn noise(seed: u64, rows: usize, columns: usize, bound: f32) -> Matrix {
    const PERIOD: usize = 65521;
    let period: Vec<_> = uniform(seed, bound).take(PERIOD).flat_map(bf16_bytes).collect();
    let storage = Arc::new(period.repeat((rows * columns).div_ceil(PERIOD)));
    Matrix { storage, ..matrix(rows, columns, std::iter::empty()) }
}

fn bf16_bytes(value: f32) -> [u8; 2] {
    bf16::from_f32(value).to_le_bytes()
}

/// A device, and ways to get numbers on and off it.
pub struct Bench<'a, D: Device> {
    pub device: &'a mut D,
    pub batch: D::Batch,
    /// Of what is not quantized.
    pub float: Precision,
}

impl<D: Device> Bench<'_, D> {
    /// Puts `values` on the device, as a model does: by embedding tokens.
    pub fn rows(&mut self, values: &Matrix) -> Result<D::Rows> {
        let table = self.device.load_embedding(values, 0, self.float)?;
        let mut rows = self.device.new_rows(values.rows, values.columns)?;
        self.embed(&table, &Vec::from_iter(0..values.rows as u32), &mut rows)?;
        Ok(rows)
    }

    fn embed(&mut self, table: &D::Embedding, tokens: &[u32], out: &mut D::Rows) -> Result<()> {
        self.device.upload(&[Span { tokens, position: 0, pages: &[] }], &[], &mut self.batch)?;
        self.device.embed(table, &self.batch, out)
    }

    pub fn read(&mut self, rows: &D::Rows, len: usize, width: usize) -> Result<Vec<f32>> {
        let mut values = vec![0.0; len * width];
        for (row, values) in values.chunks_exact_mut(width).enumerate() {
            self.device.read_row(rows, row, values)?;
        }
        Ok(values)
    }

    /// Does `work` twice, since a card loads a kernel when it is first used, and times the second.
    pub fn time(&mut self, mut work: impl FnMut(&mut Self) -> Result<()>) -> Result<Duration> {
        work(self).and_then(|()| self.device.finish())?;
        let began = Instant::now();
        work(self).and_then(|()| self.device.finish())?;
        Ok(began.elapsed())
    }

    /// Some tokens belong to other ranks.
    fn embedding(&mut self) -> Result<Outcome> {
        let table = self.device.load_embedding(&noise(1, 64, HIDDEN, 1.0), 16, self.float)?;
        let tokens: Vec<_> = (0..ROWS as u32).map(|row| row * 37 % 96).collect();
        let mut out = self.device.new_rows(ROWS, HIDDEN)?;
        let time = self.time(|bench| bench.embed(&table, &tokens, &mut out))?;
        Ok(Outcome { values: self.read(&out, ROWS, HIDDEN)?, time })
    }

    fn norm(&mut self, seed: u64, width: usize) -> Result<D::Norm> {
        self.device.load_norm(&Vec::from_iter(uniform(seed, 0.5).map(|value| 1.0 + value).take(width)), 1e-6)
    }

    fn add_norm(&mut self) -> Result<Outcome> {
        let (norm, mut out) = (self.norm(1, HIDDEN)?, self.device.new_rows(ROWS, HIDDEN)?);
        let mut residual = self.rows(&noise(2, ROWS, HIDDEN, 1.0))?;
        let delta = self.rows(&noise(3, ROWS, HIDDEN, 1.0))?;
        let time = self.time(|bench| bench.device.add_norm(&norm, &mut residual, Some(&delta), &mut out))?;
        let values = [self.read(&residual, ROWS, HIDDEN)?, self.read(&out, ROWS, HIDDEN)?].concat();
        Ok(Outcome { values, time })
    }

    fn linear(&mut self, layer: &D::Linear, inputs: usize, outputs: usize) -> Result<Outcome> {
        let (input, mut out) =
            (self.rows(&noise(3, ROWS, inputs, 1.0))?, self.device.new_rows(ROWS, outputs)?);
        let time = self.time(|bench| bench.device.linear(layer, &input, &mut out))?;
        Ok(Outcome { values: self.read(&out, ROWS, outputs)?, time })
    }

    /// The time is that of the last decode step. A device that captures such steps has replayed it.
    fn attention(&mut self, heads: Heads) -> Result<Outcome> {
        let (qkv_width, out_width) =
            ((heads.query + 2 * heads.key_value) * heads.dim, heads.query * heads.dim);
        let [query_norm, key_norm] = [self.norm(1, heads.dim)?, self.norm(2, heads.dim)?];
        let Self { device, float, .. } = self;
        let shape = CacheShape { group: 0, layers: 1, heads, page_tokens: PAGE_TOKENS, precision: *float };
        let (mut cache, pages) = (device.new_cache(&shape, 6)?, [[vec![4, 1]], [vec![0, 5]], [vec![3, 2]]]);
        let table = device.load_embedding(&noise(3, SEQUENCE_TOKENS, qkv_width, 1.0), 0, *float)?;
        let frequencies = (0..heads.dim / 2).map(|pair| 1e6_f32.powf(-2.0 * pair as f32 / heads.dim as f32));
        let rotary = Rotary { frequencies: frequencies.collect(), scale: 1.0 };
        let rotary = device.load_rotary(&rotary, SEQUENCE_TOKENS)?;
        let step_tokens = STEPS[0].iter().sum();
        let (mut qkv, mut out) =
            (device.new_rows(step_tokens, qkv_width)?, device.new_rows(step_tokens, out_width)?);
        let mut angles = device.new_angles(step_tokens, heads.dim)?;
        let sequence_tokens = SEQUENCE_TOKENS;
        device.start_capturing(Decoding { sequences: 4, span_tokens: 1, step_tokens, sequence_tokens });

        let (mut outcome, mut positions) = (Outcome { values: Vec::new(), time: Duration::ZERO }, [0; 3]);
        let mut tokens = &Vec::from_iter(0..SEQUENCE_TOKENS as u32)[..];
        for lengths in STEPS {
            let spans = [0, 1, 2].map(|index| {
                let position = positions[index];
                positions[index] += lengths[index];
                let tokens = tokens.split_off(..lengths[index]).expect("there are enough");
                Span { tokens, position, pages: &pages[index] }
            });
            let (began, rows) = (Instant::now(), lengths.iter().sum());
            let Self { device, batch, .. } = self;
            device.upload(&spans, &Vec::from_iter(0..rows), batch)?;
            device.run(0, batch, |device| {
                device.embed(&table, batch, &mut qkv)?;
                device.angles(&rotary, batch, &mut angles)?;
                let head_norms = Some((&query_norm, &key_norm));
                let op = Attention {
                    layer: 0,
                    qkv: &qkv,
                    head_norms,
                    angles: &angles,
                    batch: &*batch,
                    wanted_only: false,
                };
                device.attention(op, &mut cache, &mut out)
            })?;
            device.finish()?;
            outcome.time = began.elapsed();
            outcome.values.extend(self.read(&out, rows, out_width)?);
        }
        Ok(outcome)
    }

    /// The values are token ids. The best 64 logits of each row differ even in BF16.
    fn picks(&mut self) -> Result<Outcome> {
        const BEST: usize = 20;
        let mut logits: Vec<_> = uniform(1, 1.0).take(3 * VOCAB).collect();
        for (index, place) in uniform(2, 0.5).take(3 * 64).enumerate() {
            logits[index / 64 * VOCAB + ((place + 0.5) * VOCAB as f32) as usize] = 2.0 + (index % 64) as f32;
        }
        let (logits, mut values) = (self.rows(&matrix(3, VOCAB, logits.into_iter()))?, Vec::new());
        let time = self.time(|bench| {
            values.clear();
            for wants in [[Want::Best(BEST), Want::All, Want::Best(1)], [Want::Best(1); 3]] {
                bench.device.read_logits(&logits, VOCAB, &wants, |row, logits| {
                    let count = if let Want::Best(count) = wants[row] { count } else { BEST };
                    let mut best = logits.all.filter(|_| count > 1).map_or(logits.best.to_vec(), |all| {
                        (0..).zip(all.iter().copied()).filter(|(_, logit)| *logit > 1.5).collect()
                    });
                    best.sort_by(|a, b| b.1.total_cmp(&a.1));
                    values.extend(best.iter().take(count).map(|&(token, _)| token as f32));
                })?;
            }
            Ok(())
        })?;
        Ok(Outcome { values, time })
    }
}
