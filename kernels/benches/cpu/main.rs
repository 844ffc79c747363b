//! Each kernel's share of this machine's roofline, at the shapes of Qwen3-0.6B.
//!
//!     cargo bench -p pypto-kernels -- [WORD ...]
//!
//! Only the kernels whose names hold every word are run. `CPU_KERNELS` names an instruction set.

mod roofline;

use std::sync::Arc;

use half::bf16;
use pypto_kernels::cpu::{Cpu, Isa, Rows};
use pypto_kernels::{Attention, CacheShape, Device, Element, Heads, Matrix, Precision, Rotary, Span};

use self::roofline::{Cost, Roofline};

const HIDDEN: usize = 1024;
const INNER: usize = 3072;
const HEADS: Heads = Heads { query: 16, key_value: 8, dim: 128 };
const PAGE_TOKENS: usize = 32;
/// As many as the model has, so that weights and cache come from memory as they do in a step.
const LAYERS: usize = 28;
/// A step of many rows is bound by arithmetic, and a few layers tell as much as all.
const PREFILL_LAYERS: usize = 4;

fn main() {
    let isa = std::env::var("CPU_KERNELS").map_or(Isa::best(), |name| Isa::named(&name).unwrap());
    let threads = std::thread::available_parallelism().unwrap().get();
    let words: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let cpu = Cpu::new(isa, threads).unwrap();
    println!("{}", cpu.describe());
    let mut bench = Bench { cpu, roofline: Roofline::new(isa, threads), words };
    for precision in [Precision::Bfloat16, Precision::Int8] {
        bench.mlp(precision);
    }
    for (sequences, tokens, context) in
        [(1, 1, 4096), (16, 1, 160), (4, 128, 128), (1, 512, 1024), (1, 512, 4096)]
    {
        bench.attention(sequences, tokens, context);
    }
    bench.norm(512);
}

struct Bench {
    cpu: Cpu,
    roofline: Roofline,
    words: Vec<String>,
}

impl Bench {
    fn wants(&self, name: &str) -> bool {
        self.words.iter().all(|word| name.contains(word))
    }

    fn rows(&mut self, len: usize, width: usize) -> Rows {
        let mut rows = self.cpu.new_rows(len, width).unwrap();
        rows.write(&noise(len * width));
        rows
    }

    fn mlp(&mut self, precision: Precision) {
        let weights: Vec<_> = noise(HIDDEN * INNER).into_iter().map(bf16::from_f32).collect();
        let up = Matrix {
            rows: INNER,
            columns: HIDDEN,
            element: Element::Bf16,
            storage: Arc::new(bytemuck::cast_slice::<_, u8>(&weights).to_vec()),
            scales: None,
            bias: None,
            calibration: None,
        };
        let down = [Matrix { rows: HIDDEN, columns: INNER, ..up.clone() }];
        let mut layers = Vec::new();
        for rows in [1, 2, 4, 8, 16, 32, 512] {
            let name = format!("mlp, {precision:?}, {rows} rows");
            if !self.wants(&name) {
                continue;
            }
            let [input, mut middle, mut out] = [HIDDEN, INNER, HIDDEN].map(|width| self.rows(rows, width));
            let cpu = &mut self.cpu;
            layers.resize_with(LAYERS, || {
                (cpu.load_gated(&up, &up, precision).unwrap(), cpu.load_linear(&down, precision).unwrap())
            });
            let weights = 3 * HIDDEN * INNER;
            let cost = Cost { bytes: weights * precision.bytes(), operations: 2 * weights * rows, precision };
            self.roofline.report(&name, cost, layers_for(rows), |layer| {
                cpu.linear(&layers[layer].0, &input, &mut middle).unwrap();
                cpu.linear(&layers[layer].1, &middle, &mut out).unwrap();
            });
        }
    }

    /// Each sequence has `tokens` new ones at the end of its `context`.
    fn attention(&mut self, sequences: usize, tokens: usize, context: usize) {
        let name = format!("attention, {sequences} x {tokens} of {context} tokens");
        if !self.wants(&name) {
            return;
        }
        let (precision, layers) = (Precision::Bfloat16, layers_for(sequences * tokens));
        let shape = CacheShape { group: 0, layers, heads: HEADS, page_tokens: PAGE_TOKENS, precision };
        let pages = context / PAGE_TOKENS;
        let mut cache = self.cpu.new_cache(&shape, sequences * pages).unwrap();
        let tables: Vec<_> =
            (0..sequences).map(|n| [(n * pages..).take(pages).map(|page| page as u32).collect()]).collect();
        let rotary = Rotary { frequencies: noise(HEADS.dim / 2), scale: 1.0 };
        let norm = self.cpu.load_norm(&[1.0; HEADS.dim], 1e-6).unwrap();
        let pairs = sequences * tokens * (2 * context - tokens + 1) / 2;
        let cost = Cost {
            bytes: sequences * context * 2 * HEADS.key_value * HEADS.dim * precision.bytes(),
            operations: 4 * pairs * HEADS.query * HEADS.dim,
            precision,
        };

        // The first step writes the whole context, and the second is timed.
        for (tokens, timed) in [(context, false), (tokens, true)] {
            let ids = vec![0; tokens];
            let spans: Vec<_> =
                tables.iter().map(|pages| Span { tokens: &ids, position: context - tokens, pages }).collect();
            let [qkv, mut angles, mut out] = [HEADS.query + 2 * HEADS.key_value, 1, HEADS.query]
                .map(|heads| self.rows(sequences * tokens, heads * HEADS.dim));
            let mut batch = Default::default();
            self.cpu.upload(&spans, &[], &mut batch).unwrap();
            self.cpu.angles(&rotary, &batch, &mut angles).unwrap();
            let attend = |layer| {
                let (head_norms, wanted_only) = (Some((&norm, &norm)), !timed);
                let op =
                    Attention { layer, qkv: &qkv, head_norms, angles: &angles, batch: &batch, wanted_only };
                self.cpu.attention(op, &mut cache, &mut out).unwrap();
            };
            if timed {
                self.roofline.report(&name, cost, layers, attend);
            } else {
                (0..layers).for_each(attend);
            }
        }
    }

    /// Its rows mostly stay in the processor's caches, so it can pass the roofline of memory.
    fn norm(&mut self, rows: usize) {
        let name = format!("add and norm, {rows} rows");
        if !self.wants(&name) {
            return;
        }
        let [mut residual, delta, mut out] = [HIDDEN; 3].map(|width| self.rows(rows, width));
        let norm = self.cpu.load_norm(&noise(HIDDEN), 1e-6).unwrap();
        let (values, precision) = (rows * HIDDEN, Precision::Float32);
        let cost = Cost { bytes: 4 * values * precision.bytes(), operations: 5 * values, precision };
        self.roofline.report(&name, cost, LAYERS, |_| {
            self.cpu.add_norm(&norm, &mut residual, Some(&delta), &mut out).unwrap();
        });
    }
}

fn layers_for(rows: usize) -> usize {
    if rows > 64 { PREFILL_LAYERS } else { LAYERS }
}

fn noise(count: usize) -> Vec<f32> {
    (0..count).map(|_| rand::random_range(-1.0..1.0)).collect()
}
