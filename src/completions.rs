//! `pypto-serving completions`.

use std::io::{ErrorKind, Write};

use clap::CommandFactory;
use clap_complete::Shell;
use pypto_common::log::{Format, Log};

/// The name that the generator is given. With a hyphen in it, the script for bash completes nothing after a subcommand.
const PLAIN_NAME: &str = "pypto_serving";

#[derive(clap::Args)]
pub struct Completions {
    /// The shell to write the script for
    #[arg(value_parser = ["bash", "fish", "zsh"])]
    shell: String,
}

impl Completions {
    pub fn run(self) -> anyhow::Result<()> {
        Log::stderr("completions".into(), Format::Text).install();
        let shell: Shell = self.shell.parse().map_err(anyhow::Error::msg)?;
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut crate::Cli::command().name(PLAIN_NAME), PLAIN_NAME, &mut script);
        let script = String::from_utf8(script)?.replace(PLAIN_NAME, env!("CARGO_PKG_NAME"));
        match std::io::stdout().write_all(script.as_bytes()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            written => Ok(written?),
        }
    }
}
