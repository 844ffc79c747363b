//! What has gone wrong in a replica, and which of its ranks is to blame.

use std::time::Duration;

use anyhow::anyhow;
use pypto_common::Refusal;
use pypto_proto::ABSENT_RANK;
use tonic::{Code, Status};

#[derive(Debug)]
pub struct Fault {
    /// The rank that seems to be the cause, counted within its replica.
    pub local_rank: usize,
    pub cause: anyhow::Error,
}

impl Fault {
    pub fn new(local_rank: usize, cause: impl Into<anyhow::Error>) -> Self {
        Self { local_rank, cause: cause.into() }
    }

    pub fn exited(local_rank: usize) -> Self {
        Self::new(local_rank, anyhow!("it exited"))
    }

    pub fn hung(local_rank: usize, step_timeout: Duration) -> Self {
        Self::new(local_rank, anyhow!("it hung for {step_timeout:?}; --step-timeout raises the limit"))
    }

    /// Interprets the status with which `sender` has ended its step stream. `timed_out` makes the fault for a
    /// collective that a rank has missed.
    pub fn in_step(sender: usize, status: &Status, timed_out: impl FnOnce(usize) -> Self) -> Self {
        match status.code() {
            Code::DeadlineExceeded => timed_out(absent_rank(status).unwrap_or(sender)),
            _ => Self::reported_by(sender, status),
        }
    }

    /// Interprets the status with which `sender` has ended its load.
    pub fn in_load(sender: usize, status: &Status) -> Self {
        const ADVICE: &str = "--init-timeout raises the limit";
        match (status.code(), absent_rank(status)) {
            (Code::DeadlineExceeded, Some(absent)) => Self::new(
                absent,
                anyhow!("start-up made no progress while its peers waited for it; {ADVICE}"),
            ),
            (Code::DeadlineExceeded, None) => Self::new(sender, anyhow!("{}; {ADVICE}", status.message())),
            _ => Self::reported_by(sender, status),
        }
    }

    fn reported_by(sender: usize, status: &Status) -> Self {
        match status.code() {
            Code::InvalidArgument => Self::new(sender, Refusal::new(status.message())),
            _ => Self::new(sender, anyhow!("{}", status.message())),
        }
    }
}

fn absent_rank(status: &Status) -> Option<usize> {
    status.metadata().get(ABSENT_RANK)?.to_str().ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn missed_by(rank: usize) -> Status {
        let mut status = Status::deadline_exceeded("a collective timed out");
        status.metadata_mut().insert(ABSENT_RANK, rank.into());
        status
    }

    fn blame(fault: Fault) -> (usize, String) {
        (fault.local_rank, fault.cause.to_string())
    }

    #[test]
    fn an_error_in_a_step_blames_its_sender_and_a_missed_collective_the_absent_rank() {
        let from_rank_1 =
            |status| blame(Fault::in_step(1, &status, |rank| Fault::new(rank, anyhow!("hung"))));
        assert_eq!(from_rank_1(Status::internal("panic: page 7")), (1, "panic: page 7".into()));
        assert_eq!(from_rank_1(missed_by(3)), (3, "hung".into()));
    }

    #[test]
    fn a_collective_missed_in_a_load_blames_the_absent_rank_and_names_the_flag() {
        for (status, culprit) in [(missed_by(3), 3), (Status::deadline_exceeded("a collective timed out"), 1)]
        {
            let (rank, cause) = blame(Fault::in_load(1, &status));
            assert_eq!(rank, culprit);
            assert!(cause.contains("--init-timeout"), "{cause}");
        }
        assert!(Fault::in_load(1, &Status::invalid_argument("bad config")).cause.is::<Refusal>());
    }
}
