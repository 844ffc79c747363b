//! The protocol by which one thread offers a job to the pool's helper threads.
//!
//! A job waits only for threads that have joined it: one that has lost its core to the router holds up at most the
//! task that it is in. The primitives come from the parent module, so that loom can check this same file.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use super::{AtomicBool, AtomicU64, AtomicUsize, Cell, park, relax};

// `JobSlot::state` packs the job's number, whether threads may still join the job, and how many are in it.
const JOB: u64 = 1 << 32;
const OPEN: u64 = 1 << 31;
const JOINED: u64 = OPEN - 1;

/// A job's code, which each thread calls with its own index.
pub type Job<'a> = &'a (dyn Fn(usize) + Sync);

pub struct JobSlot {
    state: AtomicU64,
    job: Cell<Job<'static>>,
    /// The number of helpers that are parked, or about to be.
    pub sleepers: AtomicUsize,
    has_panicked: AtomicBool,
    is_stopped: AtomicBool,
}

// SAFETY: `job` is written only while the slot is closed and empty, and read only by threads that have joined.
unsafe impl Sync for JobSlot {}

impl JobSlot {
    pub fn new() -> Self {
        Self {
            state: AtomicU64::new(0),
            job: Cell::new(&|_| ()),
            sleepers: AtomicUsize::new(0),
            has_panicked: AtomicBool::new(false),
            is_stopped: AtomicBool::new(false),
        }
    }

    /// Runs `job` here as thread 0, and on every helper that turns up before that call returns. `unpark_helpers` is
    /// called if any helper may be asleep.
    ///
    /// # Safety
    /// No other call of this function may be running on the same slot.
    pub unsafe fn broadcast(&self, job: Job, unpark_helpers: impl FnOnce()) {
        // SAFETY: the last job is closed and empty, so nobody reads the cell. This one is closed and
        // empty again before the function returns or unwinds, so `job` outlives every use.
        self.job.set(unsafe { std::mem::transmute::<Job, Job<'static>>(job) });
        self.state.fetch_add(JOB | OPEN, SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            unpark_helpers();
        }

        let outcome = catch_unwind(AssertUnwindSafe(|| job(0)));
        self.state.fetch_and(!OPEN, SeqCst);
        let mut polls = 0;
        while self.state.load(SeqCst) & JOINED != 0 {
            relax(&mut polls);
        }
        let helper_panicked = self.has_panicked.swap(false, Relaxed);
        if let Err(panic) = outcome {
            resume_unwind(panic);
        }
        assert!(!helper_panicked, "a compute thread panicked");
    }

    /// Runs a helper until the slot is stopped. An idle helper polls for `spin`, and then parks.
    pub fn serve(&self, thread: usize, spin: Duration) {
        let mut last_job = 0;
        let mut idle_since = Instant::now();
        let mut polls = 0;
        while !self.is_stopped.load(SeqCst) {
            let state = self.state.load(SeqCst);
            if state & OPEN != 0 && state / JOB != last_job {
                if self.state.compare_exchange(state, state + 1, SeqCst, SeqCst).is_err() {
                    continue;
                }
                // This thread has joined the open job, so the job is set and stays alive.
                let job = self.job.get();
                if catch_unwind(AssertUnwindSafe(|| job(thread))).is_err() {
                    self.has_panicked.store(true, Relaxed);
                }
                self.state.fetch_sub(1, SeqCst);
                last_job = state / JOB;
                idle_since = Instant::now();
                polls = 0;
            } else if idle_since.elapsed() < spin {
                relax(&mut polls);
            } else {
                // The helper counts itself before it checks, so it never sleeps through a job that opens in between.
                self.sleepers.fetch_add(1, SeqCst);
                if self.state.load(SeqCst) / JOB == state / JOB {
                    park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
                idle_since = Instant::now();
            }
        }
    }

    /// Makes each helper return once it has been unparked.
    pub fn stop(&self) {
        self.is_stopped.store(true, SeqCst);
    }
}
