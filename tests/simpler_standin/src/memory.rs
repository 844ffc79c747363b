//! The card's memory. Its addresses cannot be read on the host, and new memory is full of NaNs.

use std::collections::BTreeMap;
use std::{env, ptr};

/// No host can map addresses from here on.
const FIRST_ADDRESS: usize = 0x7f00 << 48;
const GAP: usize = 4096;

pub struct Memory {
    pub total: usize,
    pub used: usize,
    next: usize,
    blocks: BTreeMap<usize, Block>,
}

/// Host memory that is aligned for any element.
pub struct Block {
    words: Vec<u64>,
    bytes: usize,
}

impl Block {
    pub fn poisoned(bytes: usize) -> Self {
        Self { words: vec![u64::MAX; bytes.div_ceil(8)], bytes }
    }

    pub fn start(&mut self) -> *mut u8 {
        self.words.as_mut_ptr().cast()
    }
}

impl Memory {
    pub fn new() -> Self {
        let gigabytes =
            env::var("STANDIN_MEMORY_GB").map_or(1.0, |text| text.parse().expect("a number of GB"));
        let total = (gigabytes * f64::from(1 << 30)) as usize;
        Self { total, used: 0, next: FIRST_ADDRESS, blocks: BTreeMap::new() }
    }

    pub fn allocate(&mut self, bytes: usize) -> *mut u8 {
        if bytes == 0 || bytes > self.total - self.used {
            return ptr::null_mut();
        }
        let address = self.next;
        self.next += bytes.next_multiple_of(GAP) + GAP;
        self.used += bytes;
        self.blocks.insert(address, Block::poisoned(bytes));
        ptr::without_provenance_mut(address)
    }

    pub fn free(&mut self, address: *mut u8) {
        self.used -= self.blocks.remove(&address.addr()).expect("only an allocation can be freed").bytes;
    }

    /// Returns where the host keeps these bytes.
    pub fn locate(&mut self, address: *const u8, bytes: usize) -> *mut u8 {
        let (start, block) = self.blocks.range_mut(..=address.addr()).next_back().expect("a device address");
        let offset = address.addr() - start;
        assert!(offset + bytes <= block.bytes, "{bytes} bytes at {offset} overrun {}", block.bytes);
        block.start().wrapping_add(offset)
    }
}
