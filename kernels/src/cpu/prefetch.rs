//! Keeps memory busy while the processor multiplies.

use super::tile::LINE_BYTES;

/// Asks for the cache line at `address`, which need not be valid. It goes to an outer cache, which can
/// wait for more lines at once than the first can.
#[inline(always)]
pub fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T2, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T2>(std::ptr::without_provenance(address));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every AArch64 processor has the instruction, and it never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
    let _ = address;
}

/// Prefetches `N` equally long stretches of memory side by side, a few lines at each step.
pub struct Lookahead<const N: usize> {
    starts: [usize; N],
    done: usize,
    bytes: usize,
    bytes_per_step: usize,
}

impl<const N: usize> Lookahead<N> {
    /// Covers `bytes` from each of `starts` within `steps` steps.
    #[inline(always)]
    pub fn new(starts: [usize; N], bytes: usize, steps: usize) -> Self {
        Self { starts, done: 0, bytes, bytes_per_step: bytes.div_ceil(steps * LINE_BYTES) * LINE_BYTES }
    }

    #[inline(always)]
    pub fn step(&mut self) {
        let end = self.bytes.min(self.done + self.bytes_per_step);
        while self.done < end {
            self.starts.iter().for_each(|start| prefetch(start + self.done));
            self.done += LINE_BYTES;
        }
    }
}
