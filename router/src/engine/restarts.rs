//! The restart budget: how many faults the server recovers from before it gives up.

use std::time::Duration;

use tokio::time::Instant;

use crate::scheduler::FaultId;
use crate::supervisor::{Outage, OutageKind};

const WINDOW: Duration = Duration::from_secs(600);
/// A host may hold ranks of many replicas, which all miss it within this time.
const ONE_OUTAGE: Duration = Duration::from_secs(15);
/// A replica that fails this many probes in a row is not expected back. The budget alone would never be spent by
/// ranks that take minutes to load or to hang.
const MAX_FAILED_PROBES: usize = 3;

pub struct RestartBudget {
    limit: usize,
    /// The faults that count against the limit, with their times and causes, oldest first.
    charged: Vec<(FaultId, Instant, String)>,
    next_fault: u64,
    last_host_charge: Option<Instant>,
    /// Why each replica is not expected back, if it is not.
    given_up: Vec<Option<String>>,
    /// The probes that each replica has failed since it was last up.
    failed_probes: Vec<usize>,
}

impl RestartBudget {
    pub fn new(limit: usize, replicas: usize) -> Self {
        Self {
            limit,
            charged: Vec::new(),
            next_fault: 0,
            last_host_charge: None,
            given_up: vec![None; replicas],
            failed_probes: vec![0; replicas],
        }
    }

    pub fn charge(&mut self, replica: usize, Outage { cause, kind }: Outage, now: Instant) -> FaultId {
        self.next_fault += 1;
        self.failed_probes[replica] += usize::from(kind == OutageKind::ProbeFailed);
        self.given_up[replica] = if self.failed_probes[replica] >= MAX_FAILED_PROBES {
            Some(format!("{cause}, and no request succeeds on that machine"))
        } else {
            (kind == OutageKind::HostStillAway).then(|| cause.clone())
        };
        let is_charged = match kind {
            OutageKind::RankFailed | OutageKind::ProbeFailed => true,
            OutageKind::HostLost if self.last_host_charge.is_none_or(|at| now - at >= ONE_OUTAGE) => {
                self.last_host_charge = Some(now);
                true
            }
            OutageKind::HostLost | OutageKind::HostNotReady | OutageKind::HostStillAway => false,
        };
        self.charged.retain(|(_, at, _)| now - *at < WINDOW);
        if is_charged {
            self.charged.push((FaultId(self.next_fault), now, cause));
        }
        FaultId(self.next_fault)
    }

    /// Takes note that a replica's ranks have processes, which shows that its hosts answer again.
    pub fn mark_spawned(&mut self, replica: usize) {
        if self.failed_probes[replica] < MAX_FAILED_PROBES {
            self.given_up[replica] = None;
        }
    }

    pub fn mark_up(&mut self, replica: usize) {
        self.given_up[replica] = None;
        self.failed_probes[replica] = 0;
    }

    /// Stops counting faults that turned out to be one request's doing.
    pub fn refund(&mut self, faults: &[FaultId]) {
        self.charged.retain(|(fault, ..)| !faults.contains(fault));
    }

    /// Fails once the budget is spent, or no replica is expected back. `in_doubt` gives the faults that may yet be
    /// refunded.
    pub fn check(&self, in_doubt: impl FnOnce() -> Vec<FaultId>) -> anyhow::Result<()> {
        if let [Some(cause), others @ ..] = &self.given_up[..]
            && others.iter().all(Option::is_some)
        {
            anyhow::bail!("{cause}");
        }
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
    use super::OutageKind::*;
    use super::*;

    fn outage(cause: &str, kind: OutageKind) -> Outage {
        Outage { cause: cause.into(), kind }
    }

    #[test]
    fn a_host_is_one_fault_for_all_its_replicas_and_ends_the_server_only_with_the_last() {
        let mut budget = RestartBudget::new(1, 3);
        let start = Instant::now();
        for replica in 0..3 {
            budget.charge(replica, outage("lost", HostLost), start);
        }
        for replica in 0..2 {
            budget.charge(replica, outage("away", HostStillAway), start);
        }
        budget.mark_spawned(1);
        budget.charge(2, outage("away", HostStillAway), start);
        assert!(budget.check(Vec::new).is_ok());
        budget.charge(1, outage("away", HostStillAway), start);
        assert_eq!(budget.check(Vec::new).unwrap_err().to_string(), "away");
        budget.charge(1, outage("again", HostLost), start + ONE_OUTAGE);
        assert!(budget.check(Vec::new).unwrap_err().to_string().starts_with("again, and --max-restarts"));
    }

    #[test]
    fn failed_probes_end_the_server_however_slowly_they_come_once_every_replica_has_them() {
        let mut budget = RestartBudget::new(100, 2);
        let start = Instant::now();
        let mut fail = |replica, times| {
            for time in 0..times {
                budget.charge(replica, outage("broken", ProbeFailed), start + time * WINDOW);
                budget.mark_spawned(replica);
            }
            budget.check(Vec::new).map_err(|error| error.to_string())
        };
        assert!(fail(0, 3).is_ok() && fail(1, 2).is_ok());
        assert_eq!(fail(1, 1).unwrap_err(), "broken, and no request succeeds on that machine");
        budget.mark_up(0);
        assert!(budget.check(Vec::new).is_ok());
    }

    #[test]
    fn only_recent_faults_that_no_request_answers_for_count() {
        let mut budget = RestartBudget::new(1, 1);
        let start = Instant::now();
        budget.charge(0, outage("old", RankFailed), start);
        let doubted = budget.charge(0, outage("first", RankFailed), start + WINDOW);
        budget.charge(0, outage("second", RankFailed), start + WINDOW);
        assert!(budget.check(Vec::new).unwrap_err().to_string().starts_with("second"));
        assert!(budget.check(|| vec![doubted]).is_ok());
        budget.refund(&[doubted]);
        assert!(budget.check(Vec::new).is_ok());
    }
}
