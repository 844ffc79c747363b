//! Where the logs go.

use std::path::PathBuf;

use pypto_common::log::{Format, Log, LogSettings};

const DEFAULT_MAX_BYTES: u64 = 64 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Logs")]
pub struct LogFlags {
    /// Write router.log and rank-N.log here [default: everything goes to standard error]
    #[arg(long, value_name = "DIR")]
    log_dir: Option<PathBuf>,
    /// The size at which NAME.log becomes NAME.log.1 [default: 64 MiB]
    #[arg(long, value_name = "BYTES", requires = "log_dir", value_parser = clap::value_parser!(u64).range(1024..))]
    log_max_bytes: Option<u64>,
    /// Plain lines, or a JSON object on each
    #[arg(long, value_name = "FORMAT", value_parser = ["text", "json"], default_value = "text")]
    log_format: String,
}

impl LogFlags {
    /// Starts the router's log.
    pub fn start(&self) -> LogSettings {
        let format = if self.log_format == "json" { Format::Json } else { Format::Text };
        let files = self.log_dir.clone().map(|dir| (dir, self.log_max_bytes.unwrap_or(DEFAULT_MAX_BYTES)));
        let settings = LogSettings { format, files };
        Log::open("router".into(), &settings).install();
        settings
    }
}
