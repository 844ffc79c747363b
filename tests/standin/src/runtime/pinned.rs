//! Page-locked host memory, the only kind that a copy can be queued for.

use std::sync::Arc;

use memmap2::MmapMut;

use super::{context, pages};
use crate::abi::Out;
use crate::error::{Result, code};
use crate::handles::{Handle, Table};

pub static BUFFERS: Table<Arc<MmapMut>> = Table::new("aclrtMallocHost buffer", code::RT_PARAM);

/// Returns how many pinned bytes there are from this address on.
pub fn room_at(address: usize) -> Option<usize> {
    let buffer = BUFFERS.at_or_before(address)?;
    (buffer.as_ptr().addr() + buffer.len()).checked_sub(address).filter(|&room| room > 0)
}

pub fn allocate(address: Out<usize>, len: usize) -> Result {
    context::current()?;
    ensure!(len > 0, INVALID_PARAM, "the size is 0");
    let mut buffer = pages::host_memory(len)?;
    buffer.fill(pages::POISON);
    let start = Handle(buffer.as_mut_ptr().expose_provenance());
    address.set(BUFFERS.add_at(start, Arc::new(buffer)).0)
}

pub fn free(address: Handle) -> Result {
    BUFFERS.remove(address).map(drop)
}
