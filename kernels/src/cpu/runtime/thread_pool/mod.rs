//! The pool of compute threads. The thread that drives the device is one of them, and the others are its helpers.
//!
//! A job is a number of tasks. Each thread starts on its own contiguous share, so that it reads
//! memory in order, and then steals from the others' shares.

mod job_slot;
#[cfg(test)]
mod loom_tests;

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle, park};
use std::time::Duration;

use self::job_slot::{Job, JobSlot};
use super::disjoint::Disjoint;

/// The index of the next task in one thread's share. It is alone on its cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

pub struct ThreadPool {
    slot: Arc<JobSlot>,
    helpers: Vec<JoinHandle<()>>,
    cursors: Arc<[Cursor]>,
}

impl ThreadPool {
    /// Starts the helpers. An idle one polls for `spin`, and then sleeps.
    pub fn new(threads: usize, spin: Duration) -> std::io::Result<Self> {
        let slot = Arc::new(JobSlot::new());
        let cursors = (0..threads.max(1)).map(|_| Cursor::default()).collect();
        let mut pool = Self { slot, helpers: Vec::new(), cursors };
        for index in 1..threads {
            let slot = Arc::clone(&pool.slot);
            let builder = thread::Builder::new().name(format!("compute-{index}"));
            pool.helpers.push(builder.spawn(move || slot.serve(index, spin))?);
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

    /// Runs tasks as [`Self::run`] does, and lends each thread its own entry of `scratch`.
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

    fn broadcast(&mut self, job: Job) {
        let unpark_helpers = || self.helpers.iter().for_each(|helper| helper.thread().unpark());
        // SAFETY: only this pool broadcasts on its slot, and it is borrowed mutably.
        unsafe { self.slot.broadcast(job, unpark_helpers) };
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.slot.stop();
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            let _ = helper.join();
        }
    }
}

/// Takes one turn of a spin wait. A wait that drags on yields its core, since the awaited thread may need one.
pub fn relax(polls: &mut u32) {
    *polls = polls.saturating_add(1);
    if *polls < 256 { std::hint::spin_loop() } else { thread::yield_now() }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    #[test]
    fn every_task_runs_once_on_any_thread_count() {
        for threads in [1, 2, 3, 9] {
            let mut pool = ThreadPool::new(threads, Duration::from_micros(threads as u64 % 2 * 50)).unwrap();
            for tasks in (0..40).cycle().take(2000) {
                let mut runs = vec![0; tasks];
                pool.run_chunks(&mut runs, 3, |_, chunk| chunk.iter_mut().for_each(|count| *count += 1));
                assert_eq!(runs, vec![1; tasks]);
            }
        }
    }

    #[test]
    fn sleeping_helpers_wake_for_a_job() {
        let mut pool = ThreadPool::new(3, Duration::ZERO).unwrap();
        for _ in 0..20 {
            while pool.slot.sleepers.load(SeqCst) < 2 {
                thread::yield_now();
            }
            let everyone = std::sync::Barrier::new(3);
            let leaders = AtomicUsize::new(0);
            pool.run(3, |_| {
                leaders.fetch_add(everyone.wait().is_leader().into(), SeqCst);
            });
            assert_eq!(leaders.into_inner(), 1);
        }
    }

    #[test]
    fn a_helpers_panic_reaches_the_caller_and_the_pool_survives() {
        let mut pool = ThreadPool::new(2, Duration::ZERO).unwrap();
        let caller = thread::current().id();
        let both = std::sync::Barrier::new(2);
        let job = || {
            pool.run(2, |_| {
                both.wait();
                assert_eq!(thread::current().id(), caller);
            });
        };
        assert!(catch_unwind(AssertUnwindSafe(job)).is_err());
        let total = AtomicUsize::new(0);
        pool.run(5, |index| {
            total.fetch_add(index, SeqCst);
        });
        assert_eq!(total.into_inner(), 10);
    }
}
