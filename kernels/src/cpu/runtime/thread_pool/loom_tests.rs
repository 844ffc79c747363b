//! Checks the memory orderings of `job_slot.rs`. That file is compiled again here on loom's primitives, and loom runs
//! each test under every interleaving with a few preemptions, and with every stale read that the orderings allow.

#[expect(clippy::duplicate_mod, reason = "this copy is built on loom's primitives")]
#[path = "job_slot.rs"]
mod job_slot;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use loom::cell::Cell;
use loom::thread::{self, park};

use self::job_slot::{Job, JobSlot};

/// Loom lets a `SeqCst` load pass a `SeqCst` store if the older value is an atomic's initial one, which the memory
/// model forbids. These wrappers therefore store the initial value again.
macro_rules! atomics {
    ($($name:ident: $value:ty),*) => {$(
        struct $name(loom::sync::atomic::$name);

        impl $name {
            fn new(value: $value) -> Self {
                let atomic = loom::sync::atomic::$name::new(value);
                atomic.store(value, SeqCst);
                Self(atomic)
            }
        }

        impl std::ops::Deref for $name {
            type Target = loom::sync::atomic::$name;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }
    )*};
}
atomics!(AtomicBool: bool, AtomicU64: u64, AtomicUsize: usize);

fn relax(_polls: &mut u32) {
    thread::yield_now();
}

/// A function that runs a job on the calling thread and the helpers.
type Broadcast<'a> = &'a dyn Fn(Job);

/// Has loom run `test` with this many helper threads.
fn check(helpers: usize, preemptions: usize, test: fn(Broadcast)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let slot = Arc::new(JobSlot::new());
        let spawn = |index| {
            let slot = Arc::clone(&slot);
            thread::spawn(move || slot.serve(index, Duration::ZERO))
        };
        let helpers: Vec<_> = (1..=helpers).map(spawn).collect();
        let unpark_helpers = || helpers.iter().for_each(|helper| helper.thread().unpark());
        // SAFETY: only this thread broadcasts.
        test(&|job| unsafe { slot.broadcast(job, unpark_helpers) });
        slot.stop();
        unpark_helpers();
        for helper in helpers {
            helper.join().unwrap();
        }
    });
}

/// Plain memory, in which loom reports any two accesses that are not ordered.
struct Unsynchronized(Cell<usize>);

// SAFETY: loom runs one thread at a time, and fails the test at a data race.
unsafe impl Sync for Unsynchronized {}

impl Unsynchronized {
    fn new() -> Self {
        Self(Cell::new(0))
    }

    fn add(&self, amount: usize) {
        self.0.set(self.0.get() + amount);
    }

    fn get(&self) -> usize {
        self.0.get()
    }
}

/// Runs `jobs` jobs, in each of which a thread adds the job's input to an output of its own.
fn pass_data(broadcast: Broadcast, jobs: usize) {
    let input = Unsynchronized::new();
    for job in 1..=jobs {
        input.add(1);
        let outputs = [(); 3].map(|()| Unsynchronized::new());
        broadcast(&|thread| outputs[thread].add(input.get()));
        assert_eq!(outputs[0].get(), job);
        // A helper runs a job once, or misses it.
        assert!(outputs.iter().all(|output| [0, job].contains(&output.get())));
    }
}

#[test]
fn successive_jobs_see_their_inputs_and_publish_their_outputs() {
    check(1, 4, |broadcast| pass_data(broadcast, 2));
}

#[test]
fn a_job_waits_for_each_of_two_helpers_that_has_joined() {
    check(2, 2, |broadcast| pass_data(broadcast, 1));
}

/// Each job goes on until the helper has joined it, so loom reports a lost wake-up as a deadlock.
#[test]
fn a_helper_never_sleeps_through_a_job() {
    check(1, 4, |broadcast| {
        for _ in 0..2 {
            let has_joined = loom::sync::Mutex::new(false);
            let changed = loom::sync::Condvar::new();
            broadcast(&|thread| {
                let mut has_joined = has_joined.lock().unwrap();
                if thread > 0 {
                    *has_joined = true;
                    changed.notify_one();
                }
                while !*has_joined {
                    has_joined = changed.wait(has_joined).unwrap();
                }
            });
            assert!(*has_joined.lock().unwrap());
        }
    });
}
