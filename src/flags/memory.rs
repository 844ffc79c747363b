//! The flags that move things to the host's memory.

use anyhow::Result;
use pypto_common::refuse;

#[derive(clap::Args)]
#[command(next_help_heading = "Host memory")]
pub struct MemoryFlags {
    /// Serve /sleep and /wake_up, which lend the devices to another job
    #[arg(long)]
    pub enable_sleep_mode: bool,
    /// Host memory for cache pages that the devices evict, over all ranks, such as 64GiB
    #[arg(long, value_name = "BYTES", default_value = "0", value_parser = parse_bytes)]
    host_cache_bytes: u64,
}

fn parse_bytes(text: &str) -> Result<u64, &'static str> {
    let (digits, unit) = text.split_at(text.find(|it: char| !it.is_ascii_digit()).unwrap_or(text.len()));
    let power =
        ["", "KiB", "MiB", "GiB", "TiB"].iter().position(|known| known.eq_ignore_ascii_case(unit.trim()));
    let bytes =
        digits.parse::<u64>().ok().zip(power).and_then(|(count, power)| count.checked_mul(1 << (10 * power)));
    bytes.ok_or("expected a whole number of bytes, KiB, MiB, GiB or TiB")
}

impl MemoryFlags {
    /// Each rank's share.
    pub fn host_cache_bytes(&self, ranks: usize, prefix_caching: bool) -> Result<u64> {
        if self.host_cache_bytes > 0 && !prefix_caching {
            refuse!(
                "--host-cache-bytes is a tier of the prefix cache, so it cannot go with --no-enable-prefix-caching"
            );
        }
        Ok(self.host_cache_bytes.div_ceil(ranks as u64))
    }
}
