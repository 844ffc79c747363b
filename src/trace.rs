//! `pypto-serving trace`.

use std::io::Write;
use std::path::PathBuf;

use pypto_common::log::{Format, Log};

use crate::flags::trace_output;

#[derive(clap::Subcommand)]
pub enum Trace {
    /// Make the trace from the fragments that a crashed run left
    Merge {
        /// That run's --profile-output [env: SA_PROFILE_OUTPUT] [default: profile_out]
        #[arg(value_name = "PATH")]
        output: Option<PathBuf>,
    },
}

impl Trace {
    pub fn run(self) -> anyhow::Result<()> {
        Log::stderr("trace".into(), Format::Text).install();
        let Self::Merge { output } = self;
        Ok(writeln!(std::io::stdout(), "{}", trace_output(output)?.merge()?)?)
    }
}
