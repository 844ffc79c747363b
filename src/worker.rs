//! `pypto-serving worker`: what the router starts for each rank. It is internal.

use pypto_common::log::{Format, Log};

#[derive(clap::Args)]
pub struct Worker {
    #[arg(long)]
    rank: u32,
}

impl Worker {
    pub fn run(self) -> anyhow::Result<()> {
        Log::stderr(format!("rank-{}", self.rank), Format::Json).install();
        pypto_worker::run(self.rank)
    }
}
