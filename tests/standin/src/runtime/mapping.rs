//! Virtual memory: addresses are reserved, and physical memory is mapped into them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::context;
use super::memory::{Block, Charge, Span};
use crate::abi::{In, Out};
use crate::error::{Result, code};
use crate::faults::{self, Kind};
use crate::handles::{Handle, Table, lock};

const GRANULE: usize = 2 << 20;

pub static RESERVATIONS: Table<Arc<Reservation>> = Table::new("address reservation", code::RT_PARAM);
pub static PHYSICAL: Table<Arc<Charge>> = Table::new("aclrtDrvMemHandle", code::RT_PARAM);

pub struct Reservation {
    block: Arc<Block>,
    /// By start address. A mapping keeps its memory charged even if the handle is freed.
    mapped: Mutex<BTreeMap<usize, Arc<Charge>>>,
}

/// `aclrtPhysicalMemProp`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Properties {
    handle_type: u32,
    allocation_type: u32,
    attribute: u32,
    device: i32,
    location_type: u32,
    reserved: u64,
}

impl Properties {
    fn card(self) -> Result<usize> {
        let fixed =
            (self.handle_type, self.allocation_type, self.attribute, self.location_type, self.reserved);
        ensure!(fixed == (0, 0, 4, 1, 0), INVALID_PARAM, "the properties are not those of huge device pages");
        context::card_of(self.device)
    }
}

/// The block that holds these addresses, if all of them are mapped.
pub fn backing(addresses: Range<usize>) -> Option<Arc<Block>> {
    let reservation = RESERVATIONS.at_or_before(addresses.start)?;
    let mapped = lock(&reservation.mapped);
    let mut covered = addresses.start;
    loop {
        let (start, memory) = mapped.range(..=covered).next_back()?;
        covered = Some(start + memory.len).filter(|&end| end > covered)?;
        if covered >= addresses.end {
            return Some(reservation.block.clone());
        }
    }
}

fn whole_granules(len: usize) -> Result {
    ensure!(len > 0 && len.is_multiple_of(GRANULE), RT_PARAM, "{len} is not a multiple of the granularity");
    Ok(())
}

fn reservation_at(address: usize) -> Result<Arc<Reservation>> {
    let found = RESERVATIONS.at_or_before(address).filter(|found| found.block.addresses.contains(&address));
    found.ok_or_else(|| failure!(RT_PARAM, "{address:#x} is not reserved"))
}

pub fn granularity(properties: In<Properties>, option: u32, len: Out<usize>) -> Result {
    properties.one()?.card()?;
    ensure!(option <= 1, INVALID_PARAM, "there is no granularity option {option}");
    len.set(GRANULE)
}

pub fn reserve(address: Out<usize>, len: usize, align: usize, expect: usize, flags: u64) -> Result {
    let card = context::current()?.card;
    whole_granules(len)?;
    ensure!(align == 0 && expect == 0 && flags <= 1, INVALID_PARAM, "the alignment and address must be 0");
    let block = Arc::new(Block::new(card, len, GRANULE, None)?);
    let start = Handle(block.addresses.start);
    address.set(RESERVATIONS.add_at(start, Arc::new(Reservation { block, mapped: Mutex::default() })).0)
}

pub fn release(address: Handle) -> Result {
    ensure!(lock(&RESERVATIONS.get(address)?.mapped).is_empty(), RT_PARAM, "the addresses are still mapped");
    RESERVATIONS.remove(address).map(drop)
}

pub fn allocate(memory: Out<Handle>, len: usize, properties: In<Properties>, flags: u64) -> Result {
    let card = properties.one()?.card()?;
    ensure!(card == context::current()?.card, DEVICE_ID, "the properties name another thread's device");
    ensure!(flags == 0, INVALID_PARAM, "the flags must be 0");
    whole_granules(len)?;
    faults::strike(Kind::Oom, "aclrtMallocPhysical")?;
    memory.set(PHYSICAL.add(Arc::new(Charge::new(card, len)?)))
}

pub fn free(memory: Handle) -> Result {
    PHYSICAL.remove(memory).map(drop)
}

pub fn map(address: usize, len: usize, offset: usize, memory: Handle, flags: u64) -> Result {
    context::current()?;
    let (reservation, memory) = (reservation_at(address)?, PHYSICAL.get(memory)?);
    ensure!(offset == 0 && flags == 0, INVALID_PARAM, "the offset and flags must be 0");
    ensure!(len == memory.len, RT_PARAM, "the size is {len}, but the physical memory has {}", memory.len);
    whole_granules(address)?;
    ensure!(address + len <= reservation.block.addresses.end, RT_PARAM, "the reservation is too short");
    let mut mapped = lock(&reservation.mapped);
    let before = mapped.range(..address + len).next_back();
    ensure!(before.is_none_or(|(start, other)| start + other.len <= address), RT_PARAM, "already mapped");
    mapped.insert(address, memory);
    Ok(())
}

pub fn unmap(address: usize) -> Result {
    let reservation = reservation_at(address)?;
    let len = lock(&reservation.mapped).get(&address).map(|memory| memory.len);
    Span::new(address, len.ok_or_else(|| failure!(RT_PARAM, "no mapping starts at {address:#x}"))?)?.poison();
    lock(&reservation.mapped).remove(&address);
    Ok(())
}
