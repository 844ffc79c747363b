//! The report's text. It goes out as it is made, so a crash in a vendor's library shows where it was.

use std::fmt::Display;
use std::io::Write;

use super::harness::Measurement;

const NAME_WIDTH: usize = 52;

#[derive(Default)]
pub struct Report {
    pub failures: usize,
}

impl Report {
    pub fn section(&self, title: impl Display) {
        write(format_args!("\n{title}\n"));
    }

    pub fn fact(&self, name: impl Display, value: impl Display) {
        write(format_args!("  {:<22} {value}\n", name.to_string()));
    }

    pub fn failure(&mut self, name: impl Display, reason: impl Display) {
        self.failures += 1;
        self.fact(name, format_args!("FAILED: {reason}"));
    }

    /// Runs something, and says how far its values are from `expected`. Returns them if it ran.
    pub fn compare(
        &mut self,
        name: &str,
        expected: &[f32],
        tolerance: f32,
        run: impl FnOnce() -> anyhow::Result<Measurement>,
    ) -> Option<Vec<f32>> {
        write(format_args!("  {name:<NAME_WIDTH$}"));
        match run() {
            Ok(Measurement { values, time }) => {
                write(format_args!("{:9.3} ms", time.as_secs_f64() * 1e3));
                self.verdict(difference(&values, expected), tolerance);
                Some(values)
            }
            Err(error) => {
                self.failures += 1;
                write(format_args!("FAILED: {error:#}\n"));
                None
            }
        }
    }

    /// Says how far two results are from each other.
    pub fn agree(&mut self, name: &str, one: &[f32], other: &[f32], tolerance: f32) {
        write(format_args!("  {name:<NAME_WIDTH$}{:12}", ""));
        self.verdict(difference(one, other), tolerance);
    }

    fn verdict(&mut self, difference: f32, tolerance: f32) {
        let holds = difference <= tolerance;
        self.failures += usize::from(!holds);
        let verdict = if holds { "ok".into() } else { format!("FAILED: the limit is {tolerance}") };
        write(format_args!("  off by {difference:.4}  {verdict}\n"));
    }
}

/// A reader that has gone, such as `head`, is no reason to fail.
fn write(text: std::fmt::Arguments) {
    let mut out = std::io::stdout();
    let _ = out.write_fmt(text).and_then(|()| out.flush());
}

/// The length of the error over that of the expected values, in the worst stretch, so that one wrong
/// row cannot hide among many. It is NaN if either has one, or if they differ in number.
fn difference(actual: &[f32], expected: &[f32]) -> f32 {
    const STRETCH: usize = 512;
    let stretches = actual.chunks(STRETCH).zip(expected.chunks(STRETCH)).map(|(actual, expected)| {
        let error: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        (error / expected.iter().map(|b| b * b).sum::<f32>().max(f32::MIN_POSITIVE)).sqrt().abs()
    });
    stretches.max_by(f32::total_cmp).filter(|_| actual.len() == expected.len()).unwrap_or(f32::NAN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_bad_stretch_decides_the_difference() {
        let expected = vec![2.0; 5120];
        let mut actual = vec![2.0; 5120];
        assert_eq!(difference(&actual, &expected), 0.0);
        actual[512..1024].fill(3.0);
        assert_eq!(difference(&actual, &expected), 0.5);
        assert!(difference(&actual[1..], &expected).is_nan());
        actual[0] = -f32::NAN;
        assert!(difference(&actual, &expected).is_nan());
    }
}
