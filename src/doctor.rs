//! `pypto-serving doctor`.

use pypto_common::log::{Format, Log};
use pypto_worker::doctor::{self, Examination};

#[derive(clap::Args)]
pub struct Doctor {
    #[arg(long, hide = true)]
    declarations: bool,
}

impl Doctor {
    pub fn run(self) -> anyhow::Result<()> {
        if self.declarations {
            println!("{}", doctor::declarations());
            return Ok(());
        }
        Log::stderr("doctor".into(), Format::Text).install();
        Examination { cards: doctor::has_cards().then(Vec::new), isa: None }.run()
    }
}
