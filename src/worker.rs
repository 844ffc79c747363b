//! `pypto-serving worker`: what the router starts for each rank. It is internal.

use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Worker {
    #[arg(long)]
    socket: PathBuf,
}

impl Worker {
    pub fn run(self) -> anyhow::Result<()> {
        pypto_common::log::init("rank-0", false);
        pypto_worker::run(&self.socket)
    }
}
