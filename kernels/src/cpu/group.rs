//! Collectives between the ranks of one machine, over shared memory.
//!
//! Data moves in *rounds*: each rank writes to its own slot, all meet at a barrier, and each reads
//! what it needs. Rounds alternate between two sets of slots. A rank writes to a set again only after
//! the barrier of the round in between, which the others reach after they have finished reading.

use std::cell::Cell;
use std::fs::File;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use memmap2::MmapRaw;

use super::pool::{Pool, relax};
use super::rows::Rows;
use crate::deadline::Deadline;
use crate::{Error, Result, Share};

const SLOT_VALUES: usize = 128 << 10;
/// Fewer values than this take less time than handing them to another thread.
const TASK_VALUES: usize = 8 << 10;

/// Alone on its cache lines.
#[repr(C, align(128))]
struct Counter(AtomicU32);

// The memory starts with these counters, then one for each rank: the rounds that it has reached.
const ARRIVALS: usize = 0;
const SLEEPERS: usize = 1;
const FIRST_RANK: usize = 2;

pub struct Group {
    map: MmapRaw,
    share: Share,
    round: u32,
    /// How long a rank polls for the others before it sleeps.
    spin: Duration,
    deadline: Cell<Deadline>,
}

impl Group {
    /// `memory` starts empty, and only the ranks of this group use it.
    pub(super) fn join(memory: &File, share: Share, spin: Duration) -> Result<Self> {
        let bytes = (FIRST_RANK + share.ranks) * size_of::<Counter>() + 2 * share.ranks * SLOT_VALUES * 4;
        memory.set_len(bytes as u64)?;
        let deadline = Deadline::at(Instant::now()).into();
        Ok(Self { map: MmapRaw::map_raw(memory)?, share, round: 0, spin, deadline })
    }

    pub(super) fn set_deadline(&mut self, due: Instant) {
        self.deadline.set(Deadline::at(due));
    }

    /// Every rank adds the same terms in rank order, so all get the same bits.
    pub(super) fn all_reduce(&mut self, pool: &mut Pool, values: &mut [f32]) -> Result<()> {
        for values in values.chunks_mut(SLOT_VALUES) {
            let slots = self.round(|slot| {
                pool.run_chunks(&mut slot[..values.len()], TASK_VALUES, |task, part| {
                    part.copy_from_slice(&values[task * TASK_VALUES..][..part.len()]);
                });
            })?;
            pool.run_chunks(values, TASK_VALUES, |task, sums| {
                let mut terms = slots.iter().map(|slot| &slot[task * TASK_VALUES..]);
                sums.copy_from_slice(&terms.next().expect("there is a rank")[..sums.len()]);
                terms.for_each(|terms| sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term));
            });
        }
        Ok(())
    }

    pub(super) fn gather(&mut self, part: &Rows, whole: &mut Rows) -> Result<()> {
        let (share, width) = (self.share, whole.width());
        assert_eq!(part.width(), share.of(width).len());
        let stride = whole.blocks() * super::tile::LANES;
        let whole = whole.resize(part.len()).as_flattened_mut();

        // A round carries the same block of rows and columns of every rank's part.
        let widest = width.div_ceil(share.ranks);
        let block_width = widest.min(SLOT_VALUES);
        for rows in steps(part.len(), SLOT_VALUES / block_width) {
            for columns in steps(widest, block_width) {
                let clip = |len: usize| columns.start.min(len)..columns.end.min(len);
                let slots = self.round(|slot| {
                    for (row, place) in rows.clone().zip(slot.chunks_mut(block_width)) {
                        let values = &part.values(row)[clip(part.width())];
                        place[..values.len()].copy_from_slice(values);
                    }
                })?;
                for (rank, slot) in slots.iter().enumerate().filter(|_| share.leads()) {
                    let theirs = Share { rank, ..share }.of(width);
                    for (row, values) in rows.clone().zip(slot.chunks(block_width)) {
                        let place = &mut whole[row * stride..][theirs.clone()][clip(theirs.len())];
                        place.copy_from_slice(&values[..place.len()]);
                    }
                }
            }
        }
        Ok(())
    }

    pub(super) fn broadcast(&mut self, values: &mut [u32]) -> Result<()> {
        for values in values.chunks_mut(SLOT_VALUES) {
            let slots =
                self.round(|slot| slot[..values.len()].copy_from_slice(bytemuck::cast_slice(values)))?;
            values.copy_from_slice(bytemuck::cast_slice(&slots[0][..values.len()]));
        }
        Ok(())
    }

    /// Sends `outgoing[r]` to rank `r`, and gets what that has for us in `incoming[r]`. Lengths may differ.
    pub(super) fn all_to_all(&mut self, outgoing: &[Vec<f32>], incoming: &mut [Vec<f32>]) -> Result<()> {
        let Share { rank, ranks } = self.share;
        // A slot has a box for each rank: how many values are still to come, and the next of them.
        let box_values = SLOT_VALUES / ranks;
        let load = box_values - 1;
        incoming.iter_mut().for_each(Vec::clear);
        for sent in (0..).step_by(load) {
            let slots = self.round(|slot| {
                for (message, place) in outgoing.iter().zip(slot.chunks_exact_mut(box_values)) {
                    let rest = message.get(sent..).unwrap_or_default();
                    let count = rest.len().min(load);
                    place[0] = f32::from_bits(rest.len().min(load + 1) as u32);
                    place[1..][..count].copy_from_slice(&rest[..count]);
                }
            })?;
            let to_come = |place: &[f32]| place[0].to_bits() as usize;
            for (message, slot) in incoming.iter_mut().zip(slots) {
                let place = &slot[rank * box_values..];
                message.extend(&place[1..][..to_come(place).min(load)]);
            }
            if slots
                .iter()
                .flat_map(|slot| slot.chunks_exact(box_values).take(ranks))
                .all(|place| to_come(place) <= load)
            {
                break;
            }
        }
        Ok(())
    }

    /// Lets `write` fill this rank's slot, waits for the others, and returns every rank's slot.
    fn round(&mut self, write: impl FnOnce(&mut [f32])) -> Result<&[[f32; SLOT_VALUES]]> {
        let Share { rank, ranks } = self.share;
        self.round = self.round.wrapping_add(1);
        let slots = self.map.as_mut_ptr().wrapping_add((FIRST_RANK + ranks) * size_of::<Counter>());
        let slots = slots.cast::<[f32; SLOT_VALUES]>().wrapping_add(self.round as usize % 2 * ranks);
        // SAFETY: the slot is inside the mapping, and nobody reads it until the barrier (see the module).
        write(unsafe { &mut *slots.add(rank) });
        self.barrier()?;
        // SAFETY: nobody writes to this set until we pass the next barrier, which needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(slots, ranks) })
    }

    fn counter(&self, index: usize) -> &AtomicU32 {
        // SAFETY: the mapping is page-aligned and starts with this many counters, only ever used atomically.
        let counters: &[Counter] =
            unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), FIRST_RANK + self.share.ranks) };
        &counters[index].0
    }

    fn barrier(&self) -> Result<()> {
        let (arrivals, sleepers) = (self.counter(ARRIVALS), self.counter(SLEEPERS));
        let complete = self.round.wrapping_mul(self.share.ranks as u32);
        let is_behind = |count: u32, goal: u32| count.wrapping_sub(goal).cast_signed() < 0;
        self.counter(FIRST_RANK + self.share.rank).store(self.round, SeqCst);
        if arrivals.fetch_add(1, SeqCst).wrapping_add(1) == complete && sleepers.load(SeqCst) > 0 {
            futex(arrivals, libc::FUTEX_WAKE, i32::MAX as u32, Duration::ZERO);
        }

        let (began, mut polls) = (Instant::now(), 0);
        self.next_sleep(began);
        while let seen = arrivals.load(SeqCst)
            && is_behind(seen, complete)
        {
            let now = Instant::now();
            if now - began < self.spin {
                relax(&mut polls);
            } else if let sleep = self.next_sleep(now)
                && !sleep.is_zero()
            {
                sleepers.fetch_add(1, SeqCst);
                futex(arrivals, libc::FUTEX_WAIT, seen, sleep);
                sleepers.fetch_sub(1, SeqCst);
            } else {
                let is_absent =
                    |&rank: &usize| is_behind(self.counter(FIRST_RANK + rank).load(SeqCst), self.round);
                return Err(Error::Absent { rank: (0..self.share.ranks).find(is_absent) });
            }
        }
        Ok(())
    }

    /// Counts the time since the last call against the deadline. The result is zero once that has passed.
    fn next_sleep(&self, now: Instant) -> Duration {
        let mut deadline = self.deadline.get();
        let sleep = deadline.left(now).min(deadline.slice());
        self.deadline.set(deadline);
        sleep
    }
}

fn steps(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(step).map(move |start| start..len.min(start + step))
}

/// Sleeps while `word` holds `value`, or wakes `value` sleepers, across processes. It may return early.
fn futex(word: &AtomicU32, operation: i32, value: u32, timeout: Duration) {
    let timeout = libc::timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos().into() };
    // SAFETY: both pointers are valid for the whole call, and the kernel only reads through them.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, &raw const timeout) };
}
