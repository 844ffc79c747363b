//! How many faults the server puts up with.

use std::time::Duration;

use tokio::time::Instant;

use crate::scheduler::FaultId;

const WINDOW: Duration = Duration::from_secs(600);

pub struct RestartBudget {
    limit: usize,
    /// With their times and causes, oldest first.
    charged: Vec<(FaultId, Instant, String)>,
    next_fault: u64,
}

impl RestartBudget {
    pub fn new(limit: usize) -> Self {
        Self { limit, charged: Vec::new(), next_fault: 0 }
    }

    pub fn charge(&mut self, cause: String, now: Instant) -> FaultId {
        self.next_fault += 1;
        self.charged.retain(|(_, at, _)| now - *at < WINDOW);
        self.charged.push((FaultId(self.next_fault), now, cause));
        FaultId(self.next_fault)
    }

    /// For faults that turned out to be one request's doing.
    pub fn refund(&mut self, faults: &[FaultId]) {
        self.charged.retain(|(fault, ..)| !faults.contains(fault));
    }

    /// Fails once it is spent. `in_doubt` gives the faults that may yet be refunded.
    pub fn check(&self, in_doubt: impl FnOnce() -> Vec<FaultId>) -> anyhow::Result<()> {
        if self.charged.len() <= self.limit {
            return Ok(());
        }
        let in_doubt = in_doubt();
        match self.charged.iter().filter(|(fault, ..)| !in_doubt.contains(fault)).nth(self.limit) {
            Some((_, _, cause)) => {
                anyhow::bail!("{cause}, and --max-restarts allows {} in ten minutes", self.limit)
            }
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_recent_faults_that_no_request_answers_for_count() {
        let (mut budget, start) = (RestartBudget::new(1), Instant::now());
        budget.charge("old".into(), start);
        let doubted = budget.charge("first".into(), start + WINDOW);
        budget.charge("second".into(), start + WINDOW);
        assert!(budget.check(Vec::new).unwrap_err().to_string().starts_with("second"));
        assert!(budget.check(|| vec![doubted]).is_ok());
        budget.refund(&[doubted]);
        assert!(budget.check(Vec::new).is_ok());
    }
}
