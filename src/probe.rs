//! `pypto-serving probe`: a gRPC health check for hosts that have no other client.

use pypto_common::log::{Format, Log};

use crate::flags::Seconds;

#[derive(clap::Args)]
pub struct Probe {
    /// The server's address
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The server's --grpc-port
    #[arg(long, alias = "port", value_name = "PORT")]
    grpc_port: u16,
    /// `rank-N` for one rank [default: the whole server]
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// How long to wait for the answer
    #[arg(long, value_name = "SECONDS", default_value = "5")]
    timeout: Seconds,
}

impl Probe {
    pub fn run(self) -> anyhow::Result<()> {
        Log::stderr("probe".into(), Format::Text).install();
        pypto_router::probe(&self.host, self.grpc_port, self.service.unwrap_or_default(), self.timeout.0)
    }
}
