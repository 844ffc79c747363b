//! Arithmetic on rows, shared by the operators.

use std::cmp::Ordering;

/// Sums in independent lanes, which vectorises. The order depends only on the length.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a_chunks, a_rest) = a.as_chunks::<32>();
    let (b_chunks, b_rest) = b.as_chunks::<32>();
    let mut lanes = [0.0; 32];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        for lane in 0..32 {
            lanes[lane] += a[lane] * b[lane];
        }
    }
    let eight: [f32; 8] =
        std::array::from_fn(|i| (lanes[i] + lanes[i + 8]) + (lanes[i + 16] + lanes[i + 24]));
    eight.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

pub fn int_dot(a: &[i16], b: &[i16]) -> i32 {
    a.iter().zip(b).fold(0, |sum, (&a, &b)| sum.wrapping_add(i32::from(a).wrapping_mul(b.into())))
}

pub fn add_scaled(sum: &mut [f32], scale: f32, row: &[f32]) {
    sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += scale * value);
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub fn softmax(row: &mut [f32]) {
    let most = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    row.iter_mut().for_each(|value| *value = (*value - most).exp());
    let total: f32 = row.iter().sum();
    row.iter_mut().for_each(|value| *value /= total);
}

pub fn inverse_rms(row: &[f32], eps: f64) -> f32 {
    1.0 / (dot(row, row) / row.len() as f32 + eps as f32).sqrt()
}

/// Normalises a row and returns its inverse root mean square.
pub fn rms_norm(row: &mut [f32], gamma: &[f32], eps: f64) -> f32 {
    let inverse = inverse_rms(row, eps);
    row.iter_mut().zip(gamma).for_each(|(value, gamma)| *value = *value * inverse * gamma);
    inverse
}

/// Turns a row into whole numbers up to 127 and returns their scale.
pub fn quantize(row: &mut [f32]) -> f32 {
    let most = row.iter().map(|value| value.abs()).max_by(|a, b| compare(*a, *b)).unwrap_or(0.0);
    let inverse = 127.0 / most;
    row.iter_mut().for_each(|value| *value = (*value * inverse).round_ties_even());
    most / 127.0
}

/// NaN is the greatest, so that poison wins a maximum.
pub fn compare<T: PartialOrd>(a: T, b: T) -> Ordering {
    let is_nan = |value: &T| value.partial_cmp(value).is_none();
    a.partial_cmp(&b).unwrap_or_else(|| is_nan(&a).cmp(&is_nan(&b)))
}

/// Returns the indices of the `k` greatest values, greatest first. The vendor promises no order among equals, so
/// they come in the one that callers least expect.
pub fn top_k<T: PartialOrd + Copy>(row: &[T], k: usize) -> Vec<usize> {
    let mut indices: Vec<usize> = (0..row.len()).collect();
    let order = |&a: &usize, &b: &usize| compare(row[b], row[a]).then(b.cmp(&a));
    if k < indices.len() {
        indices.select_nth_unstable_by(k, order);
        indices.truncate(k);
    }
    indices.sort_unstable_by(order);
    indices
}

/// Rotates channel `i` with `i + len / 2`, or neighbours if interleaved. The tables have a value per channel.
pub fn rotate(row: &mut [f32], cos: &[f32], sin: &[f32], interleaved: bool) {
    let half = row.len() / 2;
    for pair in 0..half {
        let (i, j) = if interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + half) };
        (row[i], row[j]) = (row[i] * cos[i] - row[j] * sin[i], row[j] * cos[j] + row[i] * sin[j]);
    }
}
