//! Time limits, from a flag or a variable.

use std::str::FromStr;
use std::time::Duration;

use pypto_common::Refusal;

/// A longer limit is cut to this, about 30 years, since clocks overflow when given much more.
const MAX_SECONDS: f64 = 1e9;

#[derive(Clone, Copy)]
pub struct Seconds(pub Duration);

impl FromStr for Seconds {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().parse::<f64>() {
            Ok(seconds) if seconds.is_finite() && seconds > 0.0 => {
                Ok(Self(Duration::from_secs_f64(seconds.min(MAX_SECONDS))))
            }
            _ => Err("expected a finite, positive number of seconds"),
        }
    }
}

impl Seconds {
    /// Returns the limit from the flag, else the variable unless it is blank, else the default.
    pub fn resolve(flag: Option<Self>, variable: &str, default: Duration) -> Result<Duration, Refusal> {
        let text = std::env::var_os(variable).unwrap_or_default();
        match (flag, text.to_string_lossy().trim()) {
            (Some(Self(duration)), _) => Ok(duration),
            (None, "") => Ok(default),
            (None, text) => text
                .parse()
                .map(|Self(duration)| duration)
                .map_err(|why| Refusal::new(format!("{variable} is {text:?}; {why}"))),
        }
    }
}
