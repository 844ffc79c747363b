use pypto_kernels::cpu::{Cpu, Isa};
use pypto_kernels::{Attention, CacheShape, Device, Heads, Precision, Rotary, Span};

use crate::{assert_close, bits, contents, dot, noise, rms_norm, rows_of, widen};

const EPSILON: f32 = 1e-6;

fn qkv_width(heads: Heads) -> usize {
    (heads.query + 2 * heads.key_value) * heads.dim
}

fn rotary(heads: Heads) -> Rotary {
    Rotary { frequencies: (0..heads.dim / 2).map(|pair| 0.7_f32.powi(pair as i32)).collect(), scale: 1.1 }
}

fn norm_weights(heads: Heads) -> [Vec<f32>; 2] {
    [1, 2].map(|seed| noise(seed, heads.dim).iter().map(|value| 1.0 + value / 2.0).collect())
}

fn scalar_attention(heads: Heads, qkv: &[f32]) -> Vec<f64> {
    let (rotary, [query_norm, key_norm]) = (rotary(heads), norm_weights(heads));
    let head = |position: usize, index: usize| {
        widen(&qkv[position * qkv_width(heads) + index * heads.dim..][..heads.dim])
    };
    let rotated = |position: usize, index: usize, weights: &[f32]| {
        let mut head = rms_norm(&head(position, index), weights, EPSILON.into());
        for (low, frequency) in rotary.frequencies.iter().enumerate() {
            let (sine, cosine) = f64::from(position as f32 * frequency).sin_cos();
            let high = low + heads.dim / 2;
            (head[low], head[high]) =
                (head[low] * cosine - head[high] * sine, head[high] * cosine + head[low] * sine);
        }
        head.iter().map(|value| value * f64::from(rotary.scale)).collect::<Vec<_>>()
    };
    let (mut keys, mut values) = (vec![Vec::new(); heads.key_value], vec![Vec::new(); heads.key_value]);
    let mut out = Vec::new();
    for position in 0..qkv.len() / qkv_width(heads) {
        for shared in 0..heads.key_value {
            keys[shared].push(rotated(position, heads.query + shared, &key_norm));
            values[shared].push(head(position, heads.query + heads.key_value + shared));
        }
        for index in 0..heads.query {
            let (query, shared) =
                (rotated(position, index, &query_norm), index / (heads.query / heads.key_value));
            let weights: Vec<_> =
                keys[shared].iter().map(|key| (dot(&query, key) / (heads.dim as f64).sqrt()).exp()).collect();
            let total: f64 = weights.iter().sum();
            let mix = |channel: usize| {
                weights.iter().zip(&values[shared]).map(|(w, value)| w * value[channel]).sum::<f64>()
            };
            out.extend((0..heads.dim).map(|channel| mix(channel) / total));
        }
    }
    out
}

#[derive(Clone, Copy, Debug)]
struct Setup {
    isa: Isa,
    threads: usize,
    shape: CacheShape,
    chunk: usize,
    /// The one row of each step that is wanted, if not all are.
    only: Option<usize>,
}

impl Setup {
    fn all(heads: Heads) -> impl Iterator<Item = Self> {
        Isa::available().into_iter().flat_map(move |isa| {
            [Precision::Float32, Precision::Bfloat16].map(|precision| {
                let shape = CacheShape { group: 0, layers: 2, heads, page_tokens: 16, precision };
                Self { isa, threads: 2, shape, chunk: usize::MAX, only: None }
            })
        })
    }

    /// Runs equally long sequences side by side, in scattered pages that first held NaN.
    fn run(self, sequences: &[&[f32]]) -> Vec<Vec<f32>> {
        let (heads, width) = (self.shape.heads, qkv_width(self.shape.heads));
        let mut cpu = Cpu::new(self.isa, self.threads).unwrap();
        let (count, tokens) = (sequences.len(), sequences[0].len() / width);
        let pages = tokens.div_ceil(self.shape.page_tokens);
        let mut cache = cpu.new_cache(&self.shape, count * pages).unwrap();
        let tables: Vec<_> =
            (0..count).map(|n| [(0..pages).rev().map(|page| (page * count + n) as u32).collect()]).collect();
        let [query_norm, key_norm] =
            norm_weights(heads).map(|weights| cpu.load_norm(&weights, EPSILON).unwrap());

        let mut step = |position: usize, qkv: Vec<f32>| {
            let len = qkv.len() / width;
            let ids = vec![0; len / count];
            let spans: Vec<_> = tables.iter().map(|pages| Span { tokens: &ids, position, pages }).collect();
            let (qkv, mut batch) = (rows_of(&mut cpu, &qkv, width), Default::default());
            let [mut angles, mut out] = [1, heads.query].map(|n| cpu.new_rows(len, n * heads.dim).unwrap());
            cpu.upload(&spans, self.only.as_slice(), &mut batch).unwrap();
            cpu.angles(&rotary(heads), &batch, &mut angles).unwrap();
            let head_norms = Some((&query_norm, &key_norm));
            let op = Attention {
                layer: 1,
                qkv: &qkv,
                head_norms,
                angles: &angles,
                batch: &batch,
                wanted_only: self.only.is_some(),
            };
            cpu.attention(op, &mut cache, &mut out).unwrap();
            contents(&out, len)
        };
        step(0, vec![f32::NAN; count * pages * self.shape.page_tokens * width]);

        let mut outputs = vec![Vec::new(); count];
        for start in (0..tokens).step_by(self.chunk) {
            let rows = start * width..tokens.min(start.saturating_add(self.chunk)) * width;
            let out = step(start, sequences.iter().flat_map(|qkv| &qkv[rows.clone()]).copied().collect());
            outputs
                .iter_mut()
                .zip(out.chunks(out.len() / count))
                .for_each(|(output, part)| output.extend(part));
        }
        outputs
    }
}

#[test]
fn attention_matches_scalar_code() {
    for (query, key_value, dim, tokens) in
        [(1, 1, 2, 1), (10, 2, 24, 67), (3, 3, 80, 17), (2, 1, 32, 530), (14, 1, 256, 5)]
    {
        let heads = Heads { query, key_value, dim };
        let qkv = noise(tokens, tokens * qkv_width(heads));
        let expected = scalar_attention(heads, &qkv);
        for setup in Setup::all(heads) {
            let tolerance = if setup.shape.precision == Precision::Float32 { 1e-5 } else { 1e-2 };
            assert_close(&setup.run(&[&qkv])[0], &expected, tolerance, setup);
        }
    }
}

#[test]
fn bits_do_not_depend_on_chunks_pages_threads_or_company() {
    let heads = Heads { query: 10, key_value: 2, dim: 40 };
    let [qkv, other] = [1, 2].map(|seed| noise(seed, 550 * qkv_width(heads)));
    for whole in Setup::all(heads) {
        let expected = bits(&whole.run(&[&qkv])[0]);
        for (chunk, page_tokens, threads) in [(1, 32, 1), (7, 48, 3), (100, 128, 2), (257, 16, 5)] {
            let setup = Setup { chunk, threads, shape: CacheShape { page_tokens, ..whole.shape }, ..whole };
            assert!(bits(&setup.run(&[&other, &qkv])[1]) == expected, "{setup:?}");
        }
    }
}

#[test]
fn a_wanted_row_is_the_same_when_the_others_are_left_out() {
    let heads = Heads { query: 2, key_value: 1, dim: 16 };
    let (qkv, width) = (noise(3, 150 * qkv_width(heads)), heads.query * heads.dim);
    for whole in Setup::all(heads) {
        let expected = bits(&whole.run(&[&qkv])[0]);
        for row in [0, 47, 48, 95, 96, 149] {
            let actual = bits(&Setup { only: Some(row), ..whole }.run(&[&qkv])[0]);
            assert_eq!(actual[row * width..][..width], expected[row * width..][..width], "{whole:?} {row}");
        }
    }
}
