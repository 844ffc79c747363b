//! When a run's requests are sent.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::RngExt;
use rand::rngs::StdRng;
use tokio::task::JoinSet;
use tokio::time::sleep_until;

use crate::figures::Tally;
use crate::server::Server;

#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub requests: usize,
    /// The most that are open at once.
    pub concurrency: Option<usize>,
    /// Requests a second, with random gaps as from independent users. Without it, each goes as soon as it may.
    pub rate: Option<f64>,
}

impl fmt::Display for Load {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let limits = [
            self.concurrency.map(|clients| format!("{clients} at a time")),
            self.rate.map(|rate| format!("{rate} a second")),
        ];
        write!(out, "{} requests, {}", self.requests, Vec::from_iter(limits.into_iter().flatten()).join(", "))
    }
}

impl Load {
    pub(crate) async fn apply(
        self,
        server: &Arc<Server>,
        prompt: impl Fn(&mut StdRng) -> String,
        random: &mut StdRng,
        tally: &mut Tally,
        mut progress: impl FnMut(u64, u64),
    ) {
        let (mut open, mut unsent, mut next_due) = (JoinSet::new(), self.requests, Instant::now());
        progress(0, self.requests as u64);
        while unsent > 0 || !open.is_empty() {
            let may_send = unsent > 0 && open.len() < self.concurrency.unwrap_or(usize::MAX);
            let turn = async {
                // A timer would round even no wait up to a millisecond.
                if next_due > Instant::now() {
                    sleep_until(next_due.into()).await;
                }
            };
            tokio::select! {
                () = turn, if may_send => {
                    let (server, prompt) = (Arc::clone(server), prompt(random));
                    // At a rate, a wait for a free client is part of the latency, or overload would not show.
                    let due = self.rate.map(|_| next_due);
                    open.spawn(async move { server.ask(&prompt, due.unwrap_or_else(Instant::now)).await });
                    unsent -= 1;
                    next_due += self.rate.map_or(Duration::ZERO, |rate| poisson_gap(rate, random));
                }
                Some(ended) = open.join_next() => {
                    tally.add(ended.unwrap_or_else(|panic| Err(panic.into())));
                    progress((self.requests - unsent - open.len()) as u64, self.requests as u64);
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
