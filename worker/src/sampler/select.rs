//! Top-k and top-p in linear time: the vocabulary is never sorted.

use std::cmp::Ordering;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    pub id: u32,
    pub value: f32,
}

/// Orders candidates with larger values first, and with lower ids first among equals.
pub fn best_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.value.total_cmp(&a.value).then(a.id.cmp(&b.id))
}

pub fn total(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.value)).sum()
}

/// Sets `out` to the `k` best of `values`, in no particular order. NaN and `-inf` never count.
pub fn top_k(values: &[f32], k: usize, out: &mut Vec<Candidate>) {
    out.clear();
    if k == 0 {
        return;
    }
    let cut = |out: &mut Vec<Candidate>| {
        let worst = out.select_nth_unstable_by(k - 1, best_first).1.value;
        out.truncate(k);
        worst
    };
    let mut floor = f32::NEG_INFINITY;
    for (id, &value) in (0..).zip(values) {
        if value > floor {
            out.push(Candidate { id, value });
            if out.len() / 2 >= k {
                floor = cut(out);
            }
        }
    }
    if out.len() > k {
        cut(out);
    }
}

/// Keeps the fewest best candidates whose values make up the share `p` of all, in their order.
pub fn top_p(candidates: &mut Vec<Candidate>, p: f32, scratch: &mut Vec<Candidate>) {
    let all = total(candidates);
    let mut needed = all * f64::from(p);
    // The candidates under this floor together hold less than the share that is left out.
    let floor = (all - needed) / candidates.len() as f64;
    scratch.clear();
    scratch.extend(candidates.iter().filter(|candidate| f64::from(candidate.value) >= floor));

    // Halve the range that holds the last one to keep.
    let mut range = &mut scratch[..];
    while range.len() > 1 {
        let middle = range.len() / 2;
        range.select_nth_unstable_by(middle, best_first);
        let (better, worse) = range.split_at_mut(middle);
        let held = total(better);
        if held >= needed {
            range = better;
        } else {
            range = worse;
            needed -= held;
        }
    }
    if let [last] = range {
        candidates.retain(|candidate| best_first(candidate, last).is_le());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns candidates with many ties, in a scrambled order.
    fn candidates(len: u32) -> Vec<Candidate> {
        (0..len).map(|id| Candidate { id, value: 0.5_f32.powi((id * 7919 % 23) as i32) }).collect()
    }

    fn sorted(mut candidates: Vec<Candidate>) -> Vec<Candidate> {
        candidates.sort_by(best_first);
        candidates
    }

    #[test]
    fn top_k_agrees_with_sorting() {
        for (len, k) in [(1, 1), (10, 0), (10, 10), (10, 50), (500, 1), (500, 7), (500, 300)] {
            let values: Vec<_> = candidates(len).iter().map(|c| c.value).collect();
            let mut best = Vec::new();
            top_k(&values, k, &mut best);
            assert_eq!(sorted(best), sorted(candidates(len))[..k.min(len as usize)]);
        }
    }

    #[test]
    fn top_p_agrees_with_sorting() {
        for len in [1, 2, 30, 500] {
            for p in [1e-9, 0.1, 0.5, 0.9, 0.999] {
                let all = sorted(candidates(len));
                let count = (1..).find(|&count| total(&all[..count]) >= total(&all) * f64::from(p)).unwrap();
                let mut kept = candidates(len);
                top_p(&mut kept, p, &mut Vec::new());
                assert_eq!(sorted(kept), all[..count], "{len} {p}");
            }
        }
    }
}
