use pypto_kernels::Device;
use pypto_kernels::cpu::{Cpu, Isa};

use crate::{assert_close, contents, noise, rms_norm, rows_of, widen};

#[test]
fn add_norm_matches_scalar_code() {
    for isa in Isa::available() {
        let mut cpu = Cpu::new(isa, 3).unwrap();
        for (len, width) in [(1, 1), (3, 17), (19, 100), (8, 64)] {
            let (start, change, weights) = (noise(1, len * width), noise(2, len * width), noise(3, width));
            let sum: Vec<_> = start.iter().zip(&change).map(|(a, b)| f64::from(a + b)).collect();
            let expected: Vec<_> = sum.chunks(width).flat_map(|row| rms_norm(row, &weights, 0.01)).collect();

            let (mut residual, delta) = (rows_of(&mut cpu, &start, width), rows_of(&mut cpu, &change, width));
            let (norm, mut out) = (cpu.load_norm(&weights, 0.01).unwrap(), cpu.new_rows(len, width).unwrap());
            cpu.add_norm(&norm, &mut residual, Some(&delta), &mut out).unwrap();
            assert_close(&contents(&residual, len), &sum, 0.0, (isa, width));
            assert_close(&contents(&out, len), &expected, 1e-6, (isa, width));
        }
    }
}

#[test]
fn rows_are_kept_and_copied_in_order() {
    let mut cpu = Cpu::new(Isa::best(), 1).unwrap();
    let (mut rows, mut out) = (rows_of(&mut cpu, &[0.0, 1.0, 2.0, 3.0, 4.0], 1), cpu.new_rows(2, 1).unwrap());
    let mut batch = Default::default();
    cpu.upload(&[], &[0, 2, 4], &mut batch).unwrap();
    cpu.keep_wanted(&mut rows, &batch).unwrap();
    cpu.copy_rows(&rows, 1..3, &mut out).unwrap();
    assert_eq!(contents(&out, 2), [2.0, 4.0]);
}

#[test]
fn argmax_takes_the_first_largest_and_passes_over_nan() {
    for isa in Isa::available() {
        for (len, winner) in [(1, 0), (15, 14), (16, 3), (1025, 1024), (5000, 1023), (5000, 4999)] {
            let mut values: Vec<_> = noise(len, len).iter().map(|value| value - 5.0).collect();
            values[0] = f32::NAN;
            (values[winner], values[len - 1]) = (-2.0, -2.0);
            assert_eq!(isa.argmax(&values), (winner, -2.0), "{isa:?}");
        }
        assert_eq!(isa.argmax(&[f32::NAN; 20]), (0, f32::NEG_INFINITY));
    }
}

#[test]
fn softmax_weights_match_scalar_code() {
    for isa in Isa::available() {
        for len in [2, 16, 1003] {
            let mut logits: Vec<_> = noise(len, len).iter().map(|value| value * 8.0).collect();
            (logits[0], logits[1]) = (8.0, f32::NEG_INFINITY);
            let expected: Vec<_> = widen(&logits).iter().map(|logit| ((logit - 8.0) / 2.0).exp()).collect();
            let mut weights = vec![0.0; len];
            let total = isa.softmax_weights(&logits, 8.0, 2.0, &mut weights);
            assert_close(&weights, &expected, 3e-7, isa);
            assert_close(&[total], &[expected.iter().sum()], 1e-6, isa);
            assert_eq!(weights[..2], [1.0, 0.0]);
        }
    }
}
