//! Kernel timings at the shapes of Qwen3-0.6B: `cargo bench -p pypto-kernels`.
//! An item is one arithmetic operation, so Gitem/s reads as GFLOP/s.

use std::sync::Arc;

use divan::Bencher;
use divan::counter::{BytesCount, ItemsCount};
use pypto_kernels::cpu::{Cpu, Isa, Rows};
use pypto_kernels::{Attention, CacheShape, Device, Element, Heads, Matrix, Precision, Rotary, Span};

/// As many as the model has, so that weights and cache come from memory as they do in a step.
const LAYERS: usize = 28;

fn main() {
    divan::main();
}

/// The best kernels, or those that `CPU_KERNELS` names.
fn device() -> Cpu {
    let isa = std::env::var("CPU_KERNELS").map_or(Isa::best(), |name| Isa::named(&name).unwrap());
    Cpu::new(isa, std::thread::available_parallelism().unwrap().get()).unwrap()
}

fn noise(count: usize) -> Vec<f32> {
    (0..count).map(|_| rand::random_range(-1.0..1.0)).collect()
}

fn filled(cpu: &mut Cpu, len: usize, width: usize) -> Rows {
    let mut rows = cpu.new_rows(len, width).unwrap();
    rows.write(&noise(len * width));
    rows
}

#[divan::bench(consts = [false, true], args = [1, 4, 16, 64, 512], sample_count = 20)]
fn mlp<const INT8: bool>(bencher: Bencher, rows: usize) {
    let (hidden, inner) = (1024, 3072);
    let precision = if INT8 { Precision::Int8 } else { Precision::Bfloat16 };
    let storage = Arc::new(bytemuck::cast_slice::<f32, u8>(&noise(hidden * inner)).to_vec());
    let up = Matrix {
        rows: inner,
        columns: hidden,
        element: Element::F32,
        storage,
        scales: None,
        bias: None,
        calibration: None,
    };
    let down = [Matrix { rows: hidden, columns: inner, ..up.clone() }];
    let mut cpu = device();
    let layers: Vec<_> = (0..LAYERS)
        .map(|_| (cpu.load_gated(&up, &up, precision).unwrap(), cpu.load_linear(&down, precision).unwrap()))
        .collect();
    let [input, mut middle, mut out] = [hidden, inner, hidden].map(|width| filled(&mut cpu, rows, width));

    let weights = 3 * hidden * inner * LAYERS;
    let bencher = bencher.counter(BytesCount::new(weights * precision.bytes()));
    bencher.counter(ItemsCount::new(2 * weights * rows)).bench_local(|| {
        for (gated, down) in &layers {
            cpu.linear(gated, &input, &mut middle).unwrap();
            cpu.linear(down, &middle, &mut out).unwrap();
        }
    });
}

/// Sequences, new tokens for each, and context length.
#[divan::bench(args = [(1, 1, 4096), (16, 1, 160), (1, 512, 512), (1, 512, 4096)], sample_count = 10)]
fn attention(bencher: Bencher, (sequences, tokens, context): (usize, usize, usize)) {
    let heads = Heads { query: 16, key_value: 8, dim: 128 };
    let shape =
        CacheShape { group: 0, layers: LAYERS, heads, page_tokens: 32, precision: Precision::Bfloat16 };
    let mut cpu = device();
    let pages = context / shape.page_tokens;
    let mut cache = cpu.new_cache(&shape, sequences * pages).unwrap();
    let tables: Vec<_> =
        (0..sequences).map(|n| [(n * pages..).take(pages).map(|p| p as u32).collect()]).collect();
    let rotary = Rotary { frequencies: noise(heads.dim / 2), scale: 1.0 };

    let mut step = |tokens: usize, bencher: Option<Bencher>| {
        let ids = vec![0; tokens];
        let spans: Vec<_> =
            tables.iter().map(|pages| Span { tokens: &ids, position: context - tokens, pages }).collect();
        let [qkv, mut angles, mut out] =
            [32, 1, 16].map(|n| filled(&mut cpu, sequences * tokens, n * heads.dim));
        let mut batch = Default::default();
        cpu.upload(&spans, &[], &mut batch).unwrap();
        cpu.angles(&rotary, &batch, &mut angles).unwrap();
        let mut run = || {
            for layer in 0..LAYERS {
                let op = Attention { layer, qkv: &qkv, head_norms: None, angles: &angles, batch: &batch };
                cpu.attention(op, &mut cache, &mut out).unwrap();
            }
        };
        match bencher {
            Some(bencher) => bencher.bench_local(run),
            None => run(),
        }
    };
    step(context, None);
    let pairs = sequences * tokens * (2 * context - tokens + 1) / 2;
    let bencher =
        bencher.counter(BytesCount::new(sequences * context * LAYERS * heads.key_value * heads.dim * 4));
    step(tokens, Some(bencher.counter(ItemsCount::new(4 * pairs * LAYERS * heads.query * heads.dim))));
}
