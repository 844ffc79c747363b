//! Which LoRA adapter is in which of a worker's slots.
//!
//! The scheduler has only handles. The first step that needs an adapter names it in `AdapterChanges::sent`, and the
//! engine attaches the weights, which the worker then keeps on its host. A slot can be given away as soon as no running
//! sequence uses it, because workers run steps in order.
//!
//! A job that finds no slot is *parked*. Later jobs bypass it only if they cannot make it wait longer for one: those
//! for the base model, and those for pinned adapters.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use pypto_proto::{AdapterChanges, AdapterWeights, SlotAssignment, Step};

use super::{Job, Scheduler};

/// What the scheduler knows of a LoRA adapter. The handle lives as long as the adapter is loaded or a request has it,
/// and then the workers are told to forget the weights.
#[derive(Debug)]
pub struct AdapterHandle {
    /// An id that no other load of an adapter has, even under the same name.
    pub id: u64,
    pub name: String,
    /// A hash of the weights, which keeps adapters apart in the prefix cache whatever they are called.
    pub digest: [u8; 32],
    /// A pinned adapter keeps its slot while it is idle.
    pub pinned: AtomicBool,
}

impl AdapterHandle {
    pub fn is_pinned(&self) -> bool {
        self.pinned.load(Ordering::Relaxed)
    }
}

#[derive(Clone, Default)]
struct AdapterSlot {
    adapter: Weak<AdapterHandle>,
    sequences: usize,
    last_used: u64,
}

impl AdapterSlot {
    fn is_pinned(&self) -> bool {
        self.adapter.upgrade().is_some_and(|adapter| adapter.is_pinned())
    }
}

#[derive(Default)]
pub struct AdapterSlots {
    slots: Vec<AdapterSlot>,
    /// The adapters whose weights the worker has, by id.
    sent: HashMap<u64, Weak<AdapterHandle>>,
    /// The changes that go into the next step.
    changes: AdapterChanges,
    clock: u64,
}

impl AdapterSlots {
    pub fn new(count: usize) -> Self {
        Self { slots: vec![AdapterSlot::default(); count], ..Self::default() }
    }

    /// Empties every slot, for a worker that has lost everything.
    pub fn clear(&mut self) {
        *self = Self::new(self.slots.len());
    }

    /// Has the worker drop the adapters that are gone.
    pub fn sweep(&mut self) {
        let gone = self.sent.extract_if(|_, adapter| adapter.strong_count() == 0);
        self.changes.forgotten.extend(gone.map(|(id, _)| id));
    }

    /// Returns whether pinned adapters keep their slots. They give way only if they hold every slot, which a request
    /// for an adapter that was unloaded may find.
    fn honours_pins(&self) -> bool {
        !self.slots.iter().all(AdapterSlot::is_pinned)
    }

    fn holding(&self, adapter: &Arc<AdapterHandle>) -> Option<usize> {
        self.slots.iter().position(|slot| slot.adapter.as_ptr() == Arc::as_ptr(adapter))
    }

    /// Returns the slot that has `adapter`, or else an empty one, or else the least recently used idle one.
    fn find(&self, adapter: &Arc<AdapterHandle>) -> Option<usize> {
        self.holding(adapter).or_else(|| {
            let honours_pins = self.honours_pins();
            let can_give_way =
                |slot: &AdapterSlot| slot.sequences == 0 && !(honours_pins && slot.is_pinned());
            let idle = self.slots.iter().enumerate().filter(|(_, slot)| can_give_way(slot));
            let oldest = idle.min_by_key(|(_, slot)| (slot.adapter.strong_count() > 0, slot.last_used));
            oldest.map(|(index, _)| index)
        })
    }

    fn has_room_for(&self, job: &Job) -> bool {
        job.adapter.as_ref().is_none_or(|adapter| self.find(adapter).is_some())
    }

    /// Returns whether `job` would use a slot that a parked job might get.
    fn competes(&self, job: &Job) -> bool {
        let has_its_own =
            |adapter| self.holding(adapter).is_some() && adapter.is_pinned() && self.honours_pins();
        job.adapter.as_ref().is_some_and(|adapter| !has_its_own(adapter))
    }

    /// Returns whether `job` can have a slot in this step, which carries the weights of one adapter at most so that it
    /// fits in a message.
    pub fn can_assign_slot(&self, job: &Job) -> bool {
        let can_send =
            |adapter: &AdapterHandle| self.changes.sent.is_none() || self.sent.contains_key(&adapter.id);
        job.adapter.as_deref().is_none_or(can_send) && self.has_room_for(job)
    }

    /// Returns the slot of a job that [`Self::can_assign_slot`] has just allowed.
    pub fn assign_slot(&mut self, job: &Job) -> Option<u32> {
        let adapter = job.adapter.as_ref()?;
        let id = adapter.id;
        if self.sent.insert(id, Arc::downgrade(adapter)).is_none() {
            self.changes.sent = Some(AdapterWeights { id, updates: Vec::new() });
            self.sweep();
        }
        let slot = self.holding(adapter).unwrap_or_else(|| {
            // A pin that has come since cannot take the slot away again.
            let idle = || self.slots.iter().position(|slot| slot.sequences == 0);
            let slot = self.find(adapter).or_else(idle).expect("a slot was free");
            self.slots[slot].adapter = Arc::downgrade(adapter);
            self.changes.assigned.push(SlotAssignment { slot: slot as u32, adapter: id });
            slot
        });
        self.slots[slot].sequences += 1;
        Some(slot as u32)
    }

    pub fn release(&mut self, job: &Job) {
        if let Some(slot) = job.adapter.as_ref().and_then(|adapter| self.holding(adapter)) {
            self.clock += 1;
            self.slots[slot].sequences -= 1;
            self.slots[slot].last_used = self.clock;
        }
    }

    /// Puts the changes since the last step into `step`.
    pub fn write_changes(&mut self, step: &mut Step) {
        if !step.released.is_empty() {
            self.sweep();
        }
        let AdapterChanges { forgotten, sent, assigned } = &self.changes;
        if !forgotten.is_empty() || sent.is_some() || !assigned.is_empty() {
            step.adapters = Some(std::mem::take(&mut self.changes));
        }
    }
}

/// The names of the adapters that requests have, in order and without repeats.
#[derive(Default)]
pub struct AdaptersInUse {
    pub running: Vec<String>,
    pub waiting: Vec<String>,
}

impl Scheduler {
    /// Parks and unparks jobs, so that the job at the head of the queue need not wait for a slot.
    pub(super) fn park_for_slots(&mut self) {
        if self.parked.first().is_some_and(|first| self.slots.has_room_for(first)) {
            self.parked.move_first_to(&mut self.waiting);
        }
        while let Some(head) = self.waiting.first() {
            if self.slots.has_room_for(head) && !self.must_yield_a_slot(head) {
                break;
            }
            self.waiting.move_first_to(&mut self.parked);
        }
    }

    /// Returns whether `job` would take a slot that an earlier, parked job is waiting for.
    pub(super) fn must_yield_a_slot(&self, job: &Job) -> bool {
        self.parked.first().is_some_and(|first| first.order() < job.order()) && self.slots.competes(job)
    }

    pub fn sweep_adapters(&mut self) {
        self.slots.sweep();
    }

    pub fn adapters_in_use(&self) -> AdaptersInUse {
        fn names<'a>(jobs: impl Iterator<Item = &'a Job>) -> Vec<String> {
            let names = jobs.filter_map(|job| Some(&job.adapter.as_ref()?.name));
            std::collections::BTreeSet::from_iter(names).into_iter().cloned().collect()
        }
        let running = names(self.running.values().map(|sequence| &sequence.job));
        AdaptersInUse { running, waiting: names(self.queued()) }
    }
}
