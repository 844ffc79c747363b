//! The memory in which the ranks of one machine exchange tensors: its layout, and the only pointers into it.
//!
//! The memory is an ipc-channel region, which is an anonymous `memfd`. It has no name that another process could
//! open, and the kernel frees it when the last rank that holds it dies.

use std::io;
use std::panic::catch_unwind;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use ipc_channel::ipc::IpcSharedMemory;

use crate::Result;

/// The most values that one rank can send in one round of a collective.
pub const SLOT_VALUES: usize = 128 << 10;

pub type Slot = [f32; SLOT_VALUES];

/// A counter that is alone on its cache lines.
#[repr(C, align(128))]
struct Counter(AtomicU32);

// The memory starts with the barrier's two counters. Two counters for each rank follow, and then two sets of slots.
const ARRIVALS: usize = 0;
const SLEEPERS: usize = 1;
const FIRST_RANK: usize = 2;

/// The shared memory of one group of ranks. Clones refer to the same mapping.
#[derive(Clone)]
pub struct SharedMemory {
    /// The region is kept for its mapping, and is never read as a slice.
    region: Arc<IpcSharedMemory>,
    start: NonNull<u8>,
    ranks: usize,
}

// SAFETY: the mapping lives as long as `region`. This type lends only atomics and raw pointers into it.
unsafe impl Send for SharedMemory {}
// SAFETY: the reasons are those for `Send`.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Makes fresh memory, full of zeros, for a group of `ranks`.
    pub fn for_ranks(ranks: usize) -> Result<Self> {
        let bytes = Self::bytes(ranks);
        // ipc-channel panics if it cannot make a region, as when no descriptor is free.
        let region = catch_unwind(|| IpcSharedMemory::from_bytes(&vec![0; bytes]))
            .map_err(|_| io::Error::other(format!("cannot make {bytes} bytes of shared memory")))?;
        let memory = Self::from_region(region, ranks)?;
        // Filling the region has put all its pages on this rank's NUMA node. They are freed again, so that each slot
        // lands on the node of the rank that writes to it. If the call fails, the memory is only less well placed.
        // SAFETY: the range is the whole mapping, which nobody uses yet and which reads as zeros afterwards too.
        unsafe { libc::madvise(memory.start.as_ptr().cast(), bytes, libc::MADV_REMOVE) };
        Ok(memory)
    }

    /// Wraps a region that was made for a group of `ranks`.
    pub(super) fn from_region(mut region: IpcSharedMemory, ranks: usize) -> Result<Self> {
        if region.len() != Self::bytes(ranks) {
            let problem = format!("shared memory of {} bytes is not that of {ranks} ranks", region.len());
            return Err(io::Error::other(problem).into());
        }
        // SAFETY: the slice gives only its address. Nothing is read or written through it.
        let start = NonNull::from(unsafe { region.deref_mut() }).cast();
        Ok(Self { region: Arc::new(region), start, ranks })
    }

    pub(super) fn region(&self) -> &IpcSharedMemory {
        &self.region
    }

    pub(super) fn ranks(&self) -> usize {
        self.ranks
    }

    /// Returns the count of all ranks' arrivals at all barriers so far.
    pub(super) fn arrivals(&self) -> &AtomicU32 {
        &self.counters()[ARRIVALS].0
    }

    /// Returns the count of ranks that sleep at the barrier.
    pub(super) fn sleepers(&self) -> &AtomicU32 {
        &self.counters()[SLEEPERS].0
    }

    /// Returns the number of the last round whose barrier `rank` has reached.
    pub(super) fn round_of(&self, rank: usize) -> &AtomicU32 {
        &self.counters()[FIRST_RANK + rank].0
    }

    /// Takes the place of `rank`, and returns whether it was free. Two holders would write to the same slots.
    pub(super) fn claim(&self, rank: usize) -> bool {
        self.counters()[FIRST_RANK + self.ranks + rank].0.swap(1, SeqCst) == 0
    }

    /// Returns the first of the slots, one for each rank, that `round` uses.
    pub(super) fn slots(&self, round: u32) -> *mut Slot {
        let first_set = self.start.as_ptr().wrapping_add(size_of_val(self.counters())).cast::<Slot>();
        first_set.wrapping_add(round as usize % 2 * self.ranks)
    }

    fn counters(&self) -> &[Counter] {
        // SAFETY: the mapping is page-aligned and starts with this many counters, only ever used atomically.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().cast(), FIRST_RANK + 2 * self.ranks) }
    }

    fn bytes(ranks: usize) -> usize {
        (FIRST_RANK + 2 * ranks) * size_of::<Counter>() + 2 * ranks * size_of::<Slot>()
    }
}
