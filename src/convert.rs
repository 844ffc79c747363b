//! `pypto-serving convert`.

use std::path::PathBuf;
use std::sync::Mutex;

use pypto_common::log::{Format, Log};
use pypto_router::{Progress, Unit};
use pypto_worker::Conversion;

#[derive(clap::Args)]
pub struct Convert {
    /// The released FP8 and MXFP4 checkpoint. It is only read
    #[arg(long, value_name = "DIR")]
    input_dir: PathBuf,
    /// Where the W8A8 checkpoint goes: a new or empty folder
    #[arg(long, value_name = "DIR")]
    output_dir: PathBuf,
    /// Check the input and the disk space, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Finish a conversion that was interrupted
    #[arg(long)]
    resume: bool,
}

impl Convert {
    pub fn run(self) -> anyhow::Result<()> {
        Log::stderr("convert".into(), Format::Text).install();
        let Self { input_dir: input, output_dir: output, dry_run, resume } = self;
        let progress = Mutex::new(Progress::new("Converting", Unit::Bytes));
        let report = |done, total| progress.lock().expect("nothing panics with the lock").set(done, total);
        Conversion { input, output, dry_run, resume }.run(&report)
    }
}
