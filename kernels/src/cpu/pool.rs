//! The compute threads. The thread that drives the device is one of them.
//!
//! A job is a number of tasks. Each thread starts on its own contiguous share, so that it reads
//! memory in order, and then takes from the others'. A job waits only for threads that have joined
//! it: one that has lost its core to the router holds up at most the task it is in.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::disjoint::Disjoint;

// `Shared::state` is the job's number, whether threads may still join it, and how many are in it.
const JOB: u64 = 1 << 32;
const OPEN: u64 = 1 << 31;
const JOINED: u64 = OPEN - 1;

type Work<'a> = &'a (dyn Fn(usize) + Sync);

struct Shared {
    state: AtomicU64,
    work: UnsafeCell<Work<'static>>,
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    stop: AtomicBool,
}

// SAFETY: `work` is written only while the job is closed and empty, and read only by threads in the job.
unsafe impl Sync for Shared {}

/// The next task of one thread's share, alone on its cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

pub struct Pool {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
    cursors: Arc<[Cursor]>,
}

impl Pool {
    /// An idle thread polls for `spin`, and then sleeps.
    pub fn new(threads: usize, spin: Duration) -> std::io::Result<Self> {
        let shared = Arc::new(Shared {
            state: AtomicU64::new(0),
            work: UnsafeCell::new(&|_| ()),
            sleepers: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
            stop: AtomicBool::new(false),
        });
        let cursors = (0..threads.max(1)).map(|_| Cursor::default()).collect();
        let mut pool = Self { shared, helpers: Vec::new(), cursors };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let builder = thread::Builder::new().name(format!("compute-{index}"));
            pool.helpers.push(builder.spawn(move || shared.serve(index, spin))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.cursors.len()
    }

    /// Calls `task` once with each index below `tasks`.
    pub fn run(&mut self, tasks: usize, task: impl Fn(usize) + Sync) {
        self.run_with(&mut vec![(); self.threads()], tasks, |index, ()| task(index));
    }

    /// Like [`Self::run`], and lends each thread its own entry of `scratch`.
    pub fn run_with<T: Send>(
        &mut self,
        scratch: &mut [T],
        tasks: usize,
        task: impl Fn(usize, &mut T) + Sync,
    ) {
        let threads = self.threads();
        if tasks <= 1 || threads == 1 {
            return (0..tasks).for_each(|index| task(index, &mut scratch[0]));
        }
        let share_start = |share: usize| (tasks * share).div_ceil(threads);
        let cursors = Arc::clone(&self.cursors);
        for (share, cursor) in cursors.iter().enumerate() {
            cursor.0.store(share_start(share), Relaxed);
        }
        let scratch = Disjoint::new(scratch);
        self.broadcast(&|thread| {
            // SAFETY: each thread has its own index, and joins a job once.
            let scratch = unsafe { &mut scratch.part(thread, 1)[0] };
            for share in (thread..threads).chain(0..thread) {
                let end = share_start(share + 1);
                while let index = cursors[share].0.fetch_add(1, Relaxed)
                    && index < end
                {
                    task(index, scratch);
                }
            }
        });
    }

    /// Calls `task` with the index and contents of each `len`-long chunk of `items`.
    pub fn run_chunks<T: Send>(
        &mut self,
        items: &mut [T],
        len: usize,
        task: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let total = items.len();
        let items = Disjoint::new(items);
        self.run(total.div_ceil(len), |index| {
            // SAFETY: each index is run once, and chunks do not overlap.
            task(index, unsafe { items.part(index * len, len.min(total - index * len)) });
        });
    }

    /// Runs `work` here, and on every helper that turns up before it returns.
    fn broadcast(&mut self, work: Work) {
        let shared = &*self.shared;
        // SAFETY: the last job is closed and empty, so nobody reads the cell. This one is closed and
        // empty again before the function returns or unwinds, so `work` outlives every use.
        unsafe { *shared.work.get() = std::mem::transmute::<Work, Work<'static>>(work) };
        shared.state.fetch_add(JOB | OPEN, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            self.helpers.iter().for_each(|helper| helper.thread().unpark());
        }

        let outcome = catch_unwind(AssertUnwindSafe(|| work(0)));
        shared.state.fetch_and(!OPEN, SeqCst);
        let mut polls = 0_u32;
        while shared.state.load(SeqCst) & JOINED != 0 {
            relax(&mut polls);
        }
        let helper_panicked = shared.panicked.swap(false, Relaxed);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(!helper_panicked, "a compute thread panicked");
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stop.store(true, SeqCst);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            let _ = helper.join();
        }
    }
}

impl Shared {
    fn serve(&self, thread: usize, spin: Duration) {
        let mut last_job = 0;
        let mut idle_since = Instant::now();
        let mut polls = 0;
        while !self.stop.load(SeqCst) {
            let state = self.state.load(SeqCst);
            if state & OPEN != 0 && state / JOB != last_job {
                if self.state.compare_exchange(state, state + 1, SeqCst, SeqCst).is_err() {
                    continue;
                }
                // SAFETY: this thread has joined the open job, so its work is set and stays alive.
                let work = unsafe { *self.work.get() };
                if catch_unwind(AssertUnwindSafe(|| work(thread))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                self.state.fetch_sub(1, SeqCst);
                (last_job, idle_since, polls) = (state / JOB, Instant::now(), 0);
            } else if idle_since.elapsed() < spin {
                relax(&mut polls);
            } else {
                // Counted first and checked after, so a job opened in between is never slept through.
                self.sleepers.fetch_add(1, SeqCst);
                if self.state.load(SeqCst) / JOB == state / JOB {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
                idle_since = Instant::now();
            }
        }
    }
}

/// One turn of a wait. A wait that drags on offers the core, since its cause may need one.
pub fn relax(polls: &mut u32) {
    *polls = polls.saturating_add(1);
    if *polls < 256 { std::hint::spin_loop() } else { thread::yield_now() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_on_any_thread_count() {
        for threads in [1, 2, 3, 9] {
            let mut pool = Pool::new(threads, Duration::from_micros(threads as u64 % 2 * 50)).unwrap();
            for tasks in (0..40).cycle().take(2000) {
                let mut runs = vec![0; tasks];
                pool.run_chunks(&mut runs, 3, |_, chunk| chunk.iter_mut().for_each(|count| *count += 1));
                assert_eq!(runs, vec![1; tasks]);
            }
        }
    }

    #[test]
    fn sleeping_helpers_wake_for_a_job() {
        let mut pool = Pool::new(3, Duration::ZERO).unwrap();
        for _ in 0..20 {
            while pool.shared.sleepers.load(SeqCst) < 2 {
                thread::yield_now();
            }
            let everyone = std::sync::Barrier::new(3);
            let leaders = AtomicUsize::new(0);
            pool.run(3, |_| _ = leaders.fetch_add(everyone.wait().is_leader().into(), SeqCst));
            assert_eq!(leaders.into_inner(), 1);
        }
    }

    #[test]
    fn a_helpers_panic_reaches_the_caller_and_the_pool_survives() {
        let mut pool = Pool::new(2, Duration::ZERO).unwrap();
        let (caller, both) = (thread::current().id(), std::sync::Barrier::new(2));
        let job = || {
            pool.run(2, |_| {
                both.wait();
                assert_eq!(thread::current().id(), caller);
            });
        };
        assert!(catch_unwind(AssertUnwindSafe(job)).is_err());
        let total = AtomicUsize::new(0);
        pool.run(5, |index| _ = total.fetch_add(index, SeqCst));
        assert_eq!(total.into_inner(), 10);
    }
}
