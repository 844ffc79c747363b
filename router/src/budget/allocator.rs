//! Hands freed memory back to the system. Left alone, glibc keeps what each thread has ever used.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Budget;

const INTERVAL: Duration = Duration::from_millis(500);
/// Memory is trimmed once this many bytes have been released. Ordinary traffic seldom releases so much.
const TRIM_AFTER_BYTES: usize = 16 << 20;

/// Trims the heap whenever enough memory has been released, for as long as the server runs.
pub async fn return_freed_memory(budget: Arc<Budget>) {
    glibc::use_few_arenas();
    loop {
        tokio::time::sleep(INTERVAL).await;
        if budget.released.load(Relaxed) >= TRIM_AFTER_BYTES {
            budget.released.store(0, Relaxed);
            let _ = tokio::task::spawn_blocking(glibc::trim).await;
        }
    }
}

#[cfg(target_env = "gnu")]
#[allow(unsafe_code, reason = "foreign calls")]
mod glibc {
    use nix::libc::{M_ARENA_MAX, M_MMAP_THRESHOLD, M_TRIM_THRESHOLD, malloc_trim, mallopt};

    /// Memory that one arena has freed is of no use to another. Large blocks are mapped, and so go back at once.
    pub fn use_few_arenas() {
        for (setting, value) in [(M_ARENA_MAX, 2), (M_MMAP_THRESHOLD, 1 << 20), (M_TRIM_THRESHOLD, 4 << 20)] {
            // SAFETY: `mallopt` takes no pointer, and locks the allocator itself.
            unsafe { mallopt(setting, value) };
        }
    }

    pub fn trim() {
        // SAFETY: `malloc_trim` touches only memory that is free, and locks the allocator itself.
        unsafe { malloc_trim(0) };
    }
}

#[cfg(not(target_env = "gnu"))]
mod glibc {
    pub fn use_few_arenas() {}
    pub fn trim() {}
}
