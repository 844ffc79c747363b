//! Converts DeepSeek V4's released FP8 and MXFP4 checkpoint to W8A8.
//!
//! The input is only read. Each file of the output appears under its name once it is whole, and a marker
//! says whether all of them have. So a conversion can be killed at any point, and resumed.

mod folder;
mod plan;
mod shard;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use pypto_common::OrRefuse;
use pypto_common::log::Bytes;

use self::folder::Folder;
use self::plan::ConversionPlan;
use crate::checkpoint::refuse_bad_values;

pub struct Conversion {
    pub input: PathBuf,
    pub output: PathBuf,
    pub dry_run: bool,
    pub resume: bool,
}

impl Conversion {
    /// `progress` is told how many bytes are written, and how many there are to write.
    pub fn run(&self, progress: &(dyn Fn(u64, u64) + Sync)) -> Result<()> {
        let began = Instant::now();
        let plan = ConversionPlan::new(&self.input).or_refuse()?;
        let folder = Folder::inspect(self, plan.fingerprint).or_refuse()?;
        let pending: Vec<_> =
            plan.shards.iter().filter(|shard| !shard.is_in(&self.output, &self.input)).collect();
        let total = pending.iter().map(|shard| shard.bytes()).sum();
        tracing::info!(
            "{}; {} of {} shards to write, {}",
            plan.summary(),
            pending.len(),
            plan.shards.len(),
            Bytes(total)
        );
        folder.check_space(total + plan.small_bytes()).or_refuse()?;
        if self.dry_run {
            tracing::info!("Dry run: nothing was written");
            return Ok(());
        }

        let folder = folder.claim()?;
        // These go first, so that a server gets as far as the marker, and names the real cause.
        for (name, contents) in &plan.small_files {
            if !self.output.join(name).is_file() {
                folder.write_bytes(name, contents)?;
            }
        }
        let written = std::sync::Mutex::new(0);
        let wrote = |bytes: u64| {
            let mut written = written.lock().expect("nothing panics with the lock");
            *written += bytes;
            progress(*written, total);
        };
        for shard in pending {
            refuse_bad_values(folder.write(&shard.name, |file| shard.write(file, &wrote)))?;
        }
        folder.finish()?;
        tracing::info!("Converted {} in {:.1} s", self.output.display(), began.elapsed().as_secs_f64());
        Ok(())
    }
}
