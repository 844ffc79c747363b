//! Device memory. Its addresses are unmapped on the host and never reused, and every access is checked.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::context;
pub use super::pages::POISON;
use super::pages::Pages;
use crate::abi::Out;
use crate::error::{Result, code};
use crate::faults::{self, Kind};
use crate::handles::{Handle, Table, lock};
use crate::settings::SETTINGS;

/// Linux puts nothing at these addresses, on x86-64 or aarch64.
pub const ADDRESSES: Range<usize> = 0x1000_0000_0000..0x5000_0000_0000;

pub static BLOCKS: Table<Arc<Block>> = Table::new("aclrtMalloc block", code::RT_PARAM);
static USED: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// Bytes that count against a card until this is dropped.
pub struct Charge {
    card: usize,
    pub len: usize,
}

impl Charge {
    pub fn new(card: usize, len: usize) -> Result<Self> {
        let mut cards = lock(&USED);
        let used = cards.entry(card).or_default();
        let free = SETTINGS.card_bytes - *used;
        ensure!(len <= free, OUT_OF_MEMORY, "out of memory on card {card}: {len} bytes wanted, {free} free");
        *used += len;
        Ok(Self { card, len })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        lock(&USED).entry(self.card).and_modify(|used| *used -= self.len);
    }
}

/// A range of device addresses and what it holds.
pub struct Block {
    pub addresses: Range<usize>,
    card: usize,
    pages: Mutex<Pages>,
    _charge: Charge,
}

impl Block {
    /// A block starts at an odd multiple of `align`, so that nothing can count on more.
    pub fn new(card: usize, len: usize, align: usize, charge: Charge) -> Result<Self> {
        static NEXT: AtomicUsize = AtomicUsize::new(ADDRESSES.start);
        let pages = Mutex::new(Pages::poisoned(len)?);
        let start = NEXT.fetch_add(len + 4 * align, Ordering::Relaxed).next_multiple_of(2 * align) + align;
        Ok(Self { addresses: start..start + len, card, pages, _charge: charge })
    }
}

/// Live bytes of the calling thread's card.
pub struct Span {
    block: Arc<Block>,
    range: Range<usize>,
}

impl Span {
    /// Fails as a kernel does that strays.
    pub fn new(address: usize, len: usize) -> Result<Self> {
        let end = address.saturating_add(len);
        let block = BLOCKS.at_or_before(address).filter(|block| address < block.addresses.end);
        let block = block.ok_or_else(|| {
            failure!(CORE_EXCEPTION, "{address:#x} is not live device memory: freed, or the host's")
        })?;
        let Range { start, end: limit } = block.addresses;
        ensure!(
            end <= limit,
            CORE_EXCEPTION,
            "{len} bytes at offset {} overrun an allocation of {}",
            address - start,
            limit - start
        );
        let card = block.card;
        ensure!(context::thread_card() == Some(card), CORE_EXCEPTION, "{address:#x} belongs to card {card}");
        Ok(Self { block, range: address - start..end - start })
    }

    pub fn with<T>(&self, access: impl FnOnce(&mut [u8]) -> T) -> T {
        access(lock(&self.block.pages).get(self.range.clone()))
    }

    pub fn read(&self) -> Vec<u8> {
        self.with(|bytes| bytes.to_vec())
    }

    pub fn write(&self, source: &[u8]) {
        self.with(|bytes| bytes.copy_from_slice(source));
    }

    pub fn fill(&self, byte: u8) {
        lock(&self.block.pages).fill(self.range.clone(), byte);
    }

    pub fn poison(&self) {
        self.fill(POISON);
    }
}

pub fn allocate(address: Out<usize>, len: usize, policy: u32) -> Result {
    let card = context::current()?.card;
    ensure!(len > 0, INVALID_PARAM, "the size is 0");
    ensure!(policy <= 2, INVALID_PARAM, "there is no policy {policy}");
    faults::inject(Kind::Oom, "aclrtMalloc")?;
    // The runtime rounds up to 32 bytes and adds 32.
    let charge = Charge::new(card, len.saturating_add(63) & !31)?;
    let block = Block::new(card, len, 64, charge)?;
    address.set(BLOCKS.add_at(Handle(block.addresses.start), Arc::new(block)).0)
}

/// Frees a block without waiting, so queued work that uses the block will fault.
pub fn free(address: Handle) -> Result {
    context::current()?;
    BLOCKS.remove(address).map(drop)
}

pub fn info(attribute: u32, free: Out<usize>, total: Out<usize>) -> Result {
    let card = context::current()?.card;
    ensure!(matches!(attribute, 0 | 1 | 4), INVALID_PARAM, "there is no memory attribute {attribute}");
    // These cards have high-bandwidth memory only.
    let size = if attribute == 0 { 0 } else { SETTINGS.card_bytes };
    free.set(size.saturating_sub(lock(&USED).get(&card).copied().unwrap_or(0)))?;
    total.set(size)
}
