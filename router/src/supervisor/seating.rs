//! Finds a process for each seat of a replica: by starting one, or by claiming a listener's.

use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::{join_all, try_join_all};
use nix::sys::memfd::{MFdFlags, memfd_create};
use pypto_common::Refusal;
use tokio::time::{Instant, sleep};

use super::group::Fault;
use super::rank::Rank;
use super::remote::Workers;
use super::replica::Seat;

const REDIAL_PAUSE: Duration = Duration::from_millis(250);
const REMINDER_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error("its worker has been away for {limit:?}: {cause:#}")]
pub struct StillAway {
    limit: Duration,
    cause: anyhow::Error,
}

/// Adds to `ranks` as it goes, so that whoever stops them also finds those of a start that failed.
pub fn spawn(seats: &[Seat], ranks: &mut Vec<Rank>) -> Result<(), Fault> {
    let mut spawn_all = || {
        let shared_memory = memfd_create(c"pypto-collectives", MFdFlags::MFD_CLOEXEC)?;
        seats.iter().try_for_each(|seat| Rank::spawn(seat, &shared_memory).map(|rank| ranks.push(rank)))
    };
    spawn_all().context("it cannot be started").map_err(Fault::of(ranks.len()))
}

/// Waits up to `limit` for all the seats' listeners to be there at once, so a host that reboots is one fault.
/// None is held meanwhile.
pub async fn claim(seats: &mut [Seat], workers: &Workers, limit: Duration) -> Result<Vec<Rank>, Fault> {
    let (deadline, mut next_reminder) = (Instant::now() + limit, Instant::now());
    loop {
        let Fault { member, cause } = match claim_all(seats, workers).await {
            Err(fault) if !fault.cause.is::<Refusal>() => fault,
            outcome => return outcome,
        };
        if Instant::now() >= deadline {
            return Err(Fault { member, cause: StillAway { limit, cause }.into() });
        }
        if Instant::now() >= next_reminder {
            tracing::warn!("Waiting for {}: {cause:#}", seats[member]);
            next_reminder = Instant::now() + REMINDER_INTERVAL;
        }
        sleep(REDIAL_PAUSE).await;
    }
}

async fn claim_all(seats: &mut [Seat], workers: &Workers) -> Result<Vec<Rank>, Fault> {
    let greetings = join_all(seats.iter().map(|seat| workers.greet(seat.number))).await;
    let (mut hosts, mut faults) = (Vec::new(), Vec::new());
    for (member, greeting) in greetings.into_iter().enumerate() {
        match greeting {
            Ok(host) => hosts.push(host),
            Err(cause) => faults.push(Fault { member, cause }),
        }
    }
    // A mistake is told at once, even while other hosts are away.
    if let Some(fault) = faults.into_iter().min_by_key(|fault| !fault.cause.is::<Refusal>()) {
        return Err(fault);
    }
    let claims = seats.iter_mut().zip(hosts).enumerate();
    try_join_all(
        claims.map(async |(member, (seat, host))| Rank::claim(seat, host).await.map_err(Fault::of(member))),
    )
    .await
}
