//! The threads that all of a process's grammars share. Each kind of work has its own, so a compilation or a
//! costly grammar delays no cheap one.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, LazyLock, Mutex};
use std::thread;
use std::time::Duration;

use rustix::process::{getpriority_process, setpriority_process};
use rustix::time::{ClockId, clock_gettime};

use super::lock;

/// The stack of a thread that compiles grammars, which recurses through chains of rules. Only the part that is
/// touched takes memory.
pub const STACK_BYTES: usize = 256 << 20;
const MASK_STACK_BYTES: usize = 32 << 20;
/// The niceness with which a thread gets about a tenth of a core that the model wants too, and all of one that is idle.
const LOW_PRIORITY: i32 = 10;

pub type Task = Box<dyn FnOnce() + Send>;

pub static COMPILING: LazyLock<TaskPool> = LazyLock::new(|| TaskPool::start(2, STACK_BYTES, 0));
pub static CHEAP_MASKS: LazyLock<TaskPool> =
    LazyLock::new(|| TaskPool::start(mask_threads(), MASK_STACK_BYTES, 0));
pub static COSTLY_MASKS: LazyLock<TaskPool> =
    LazyLock::new(|| TaskPool::start(mask_threads().div_ceil(2), MASK_STACK_BYTES, LOW_PRIORITY));

fn mask_threads() -> usize {
    thread::available_parallelism().map_or(1, usize::from).clamp(2, 8)
}

pub struct TaskPool(Sender<Task>);

impl TaskPool {
    fn start(count: usize, stack_bytes: usize, niceness: i32) -> Self {
        let (tasks, inbox) = channel::<Task>();
        let inbox = Arc::new(Mutex::new(inbox));
        for inbox in std::iter::repeat_n(inbox, count) {
            let work = move || {
                // On Linux a priority is one thread's own.
                let _ = getpriority_process(None).and_then(|own| setpriority_process(None, own + niceness));
                // The closure releases the lock before the task runs.
                let next = || lock(&inbox).recv().ok();
                while let Some(task) = next() {
                    task();
                }
            };
            // If no thread starts, the channel is closed, and `run` says so.
            let _ = thread::Builder::new().name("grammar-pool".into()).stack_size(stack_bytes).spawn(work);
        }
        Self(tasks)
    }

    /// Queues a task. Tasks begin in order of arrival.
    pub fn run(&self, task: Task) -> Result<(), String> {
        self.0.send(task).map_err(|_| "no thread could be started for it".into())
    }
}

/// Returns the time that this thread has spent running, which other load does not add to.
pub fn processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
