//! The arrival process: when a run's requests are sent.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::RngExt;
use rand::rngs::StdRng;
use tokio::task::JoinSet;
use tokio::time::sleep_until;

use super::endpoint::Endpoint;
use super::metrics::MetricsCollector;

#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub requests: usize,
    /// The most requests that are in flight at once.
    pub concurrency: Option<usize>,
    /// Requests a second, as a Poisson process. Without a rate, each request is sent as soon as `concurrency` allows.
    pub rate: Option<f64>,
}

impl fmt::Display for Load {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} requests", self.requests)?;
        if let Some(clients) = self.concurrency {
            write!(out, ", {clients} at a time")?;
        }
        if let Some(rate) = self.rate {
            write!(out, ", {rate} a second")?;
        }
        Ok(())
    }
}

impl Load {
    /// Sends the requests, and returns when all have ended. `progress` is told how many have, and their total.
    pub(super) async fn apply(
        self,
        endpoint: &Arc<Endpoint>,
        prompt: impl Fn(&mut StdRng) -> String,
        random: &mut StdRng,
        metrics: &mut MetricsCollector,
        mut progress: impl FnMut(u64, u64),
    ) {
        let mut in_flight = JoinSet::new();
        let mut unsent = self.requests;
        let mut next_due = Instant::now();
        progress(0, self.requests as u64);
        while unsent > 0 || !in_flight.is_empty() {
            let may_send = unsent > 0 && in_flight.len() < self.concurrency.unwrap_or(usize::MAX);
            let turn = async {
                // A timer would round even no wait up to a millisecond.
                if next_due > Instant::now() {
                    sleep_until(next_due.into()).await;
                }
            };
            tokio::select! {
                () = turn, if may_send => {
                    let endpoint = Arc::clone(endpoint);
                    let prompt = prompt(random);
                    // At a rate, a wait for a free client is part of the latency, or overload would not show.
                    let due = self.rate.map(|_| next_due);
                    in_flight.spawn(async move { endpoint.generate(&prompt, due.unwrap_or_else(Instant::now)).await });
                    unsent -= 1;
                    if let Some(rate) = self.rate {
                        next_due += poisson_gap(rate, random);
                    }
                }
                Some(ended) = in_flight.join_next() => {
                    metrics.record(ended.unwrap_or_else(|panic| Err(panic.into())));
                    progress((self.requests - unsent - in_flight.len()) as u64, self.requests as u64);
                }
            }
        }
    }
}

fn poisson_gap(rate: f64, random: &mut StdRng) -> Duration {
    Duration::from_secs_f64((1.0 - random.random::<f64>()).ln().abs() / rate)
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    #[test]
    fn gaps_are_exponential_with_the_mean_of_the_rate() {
        let mut random = StdRng::seed_from_u64(1);
        let gaps: Vec<_> = (0..20_000).map(|_| poisson_gap(50.0, &mut random).as_secs_f64()).collect();
        let over_the_mean = gaps.iter().filter(|&&gap| gap > 0.02).count() as f64 / 20_000.0;
        assert!((gaps.iter().sum::<f64>() - 400.0).abs() < 10.0);
        assert!((over_the_mean - (-1_f64).exp()).abs() < 0.02);
    }
}
