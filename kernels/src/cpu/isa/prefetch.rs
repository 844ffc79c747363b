//! Software prefetching, which keeps memory busy while the processor multiplies.

use std::sync::LazyLock;

use super::tile::LINE_BYTES;

/// The cache that lines are fetched into.
#[derive(Clone, Copy)]
enum CacheLevel {
    L1,
    Outer,
}

/// Most processors can wait for more lines at once in an outer cache. Zen 5 multiplies 8 to 16 rows
/// about 10% faster when they are fetched into L1.
static LEVEL: LazyLock<CacheLevel> =
    LazyLock::new(|| if is_zen_5_or_later() { CacheLevel::L1 } else { CacheLevel::Outer });

#[cfg(target_arch = "x86_64")]
fn is_zen_5_or_later() -> bool {
    const ZEN_5_FAMILY: u8 = 0x1a;
    let cpuid = raw_cpuid::CpuId::new();
    cpuid.get_vendor_info().is_some_and(|vendor| vendor.as_str() == "AuthenticAMD")
        && cpuid.get_feature_info().is_some_and(|features| features.family_id() >= ZEN_5_FAMILY)
}

#[cfg(not(target_arch = "x86_64"))]
fn is_zen_5_or_later() -> bool {
    false
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
fn prefetch(level: CacheLevel, address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T2, _mm_prefetch};
        match level {
            CacheLevel::L1 => _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address)),
            CacheLevel::Outer => _mm_prefetch::<_MM_HINT_T2>(std::ptr::without_provenance(address)),
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every AArch64 processor has the instruction, and it never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
    let _ = (level, address);
}

#[inline(always)]
pub fn prefetch_now(start: usize, bytes: usize) {
    let level = *LEVEL;
    for address in (start..start + bytes).step_by(LINE_BYTES) {
        prefetch(level, address);
    }
}

/// Prefetches `N` equally long stretches of memory side by side, a few lines at each step.
pub struct Prefetcher<const N: usize> {
    level: CacheLevel,
    starts: [usize; N],
    done: usize,
    bytes: usize,
    bytes_per_step: usize,
}

impl<const N: usize> Prefetcher<N> {
    /// Covers `bytes` from each of `starts` within `steps` steps.
    #[inline(always)]
    pub fn new(starts: [usize; N], bytes: usize, steps: usize) -> Self {
        let bytes_per_step = bytes.div_ceil(steps * LINE_BYTES) * LINE_BYTES;
        Self { level: *LEVEL, starts, done: 0, bytes, bytes_per_step }
    }

    #[inline(always)]
    pub fn step(&mut self) {
        let end = self.bytes.min(self.done + self.bytes_per_step);
        while self.done < end {
            for start in &self.starts {
                prefetch(self.level, start + self.done);
            }
            self.done += LINE_BYTES;
        }
    }
}
