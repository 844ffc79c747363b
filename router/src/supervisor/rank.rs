//! One rank for as long as its process lives, on this host or another.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::Result;
use tonic::transport::Channel;

use super::output::{self, LastLines, Transcript};
use super::process::Process;
use super::remote::{Claim, Greeted};
use super::replica::Seat;

pub struct Rank {
    /// On its own host.
    pub pid: u32,
    pub channel: Channel,
    hold: Hold,
    last_lines: LastLines,
}

enum Hold {
    Local(Box<Process>),
    Remote(Claim),
}

impl Rank {
    pub fn spawn(seat: &Seat, shared_memory: &OwnedFd) -> Result<Self> {
        let (transcript, last_lines) = Transcript::new(Arc::clone(&seat.log));
        let output = output::capture(seat.number, move |line| transcript.write(line))?;
        let process = Process::spawn(seat.number, output, seat.cann_log.as_deref(), Some(shared_memory))?;
        Ok(Self {
            pid: process.pid,
            channel: process.channel.clone(),
            hold: Hold::Local(process.into()),
            last_lines,
        })
    }

    /// Has another host start it, and fills in what `seat` could not know of that host.
    pub async fn claim(seat: &mut Seat, host: Greeted) -> Result<Self> {
        let (transcript, last_lines) = Transcript::new(Arc::clone(&seat.log));
        let (claim, started) = Claim::make(host.channel.clone(), seat.number, transcript).await?;
        // Free memory is never quite the same again, and a restart has to give the cache that there was.
        let first_memory = Some(seat.placement.memory_bytes).filter(|&bytes| bytes > 0);
        seat.placement = host.placement;
        seat.placement.memory_bytes = first_memory.unwrap_or(seat.placement.memory_bytes);
        seat.cann_log = started.cann_log.map(Into::into);
        Ok(Self { pid: started.pid, channel: host.channel, hold: Hold::Remote(claim), last_lines })
    }

    /// Waits for its end, and says how that came.
    pub async fn ended(&mut self) -> String {
        match &mut self.hold {
            Hold::Local(process) => process.ended().await,
            Hold::Remote(claim) => claim.ended().await,
        }
    }

    /// Whether [`Self::ended`] has found its listener gone.
    pub fn is_lost(&self) -> bool {
        matches!(&self.hold, Hold::Remote(claim) if claim.is_lost())
    }

    /// Returns its last lines.
    pub async fn kill(&mut self) -> Vec<String> {
        match &mut self.hold {
            Hold::Local(process) => process.kill().await,
            Hold::Remote(claim) => claim.give_up(),
        }
        self.last_lines.read().await
    }
}
