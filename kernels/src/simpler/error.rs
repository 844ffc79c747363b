//! What can go wrong, and what the runtime's result codes mean.

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// This binding found a mistake before the runtime saw it.
    #[error("{0}")]
    Invalid(String),
    #[error("the card has no room for {0} more bytes")]
    OutOfMemory(usize),
    /// The runtime gives details only on standard error.
    #[error("{call} failed with code {code}: {}", meaning(*.code))]
    Failed { call: String, code: i32 },
}

/// One of the sizes that each ring has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ring {
    Heap,
    TaskWindow,
    DepPool,
}

impl Ring {
    pub const ALL: [Self; 3] = [Self::Heap, Self::TaskWindow, Self::DepPool];
}

impl Error {
    /// Returns the size that was too small for a run, if its code means only that.
    pub fn exhausted(&self) -> Option<Ring> {
        match self {
            Self::Failed { code: -2, .. } => Some(Ring::Heap),
            Self::Failed { code: -3, .. } => Some(Ring::TaskWindow),
            Self::Failed { code: -4, .. } => Some(Ring::DepPool),
            _ => None,
        }
    }

    /// Returns the sizes that may have been too small, if its code has other causes too.
    pub fn suspects(&self) -> &'static [Ring] {
        match self {
            Self::Failed { code: -1 | -10, .. } => &[Ring::TaskWindow],
            Self::Failed { code: -100 | 507_018, .. } => &Ring::ALL,
            _ => &[],
        }
    }
}

fn meaning(code: i32) -> &'static str {
    match code {
        -1 => "an error on the host, or a scope with more tasks than its window",
        -2 => "the ring heap is exhausted",
        -3 => "the task window is exhausted",
        -4 => "the dependency pool overflowed",
        -5 => "a task has bad arguments",
        -7 => "the program starts more blocks together than the chip has",
        -8 => "a wait for a tensor timed out",
        -9 => "the orchestration code gave up",
        -10 => "a scope has too many tasks",
        -11 => "the tensor map overflowed",
        -100 => "the scheduler made no progress",
        -103..=-101 => "an asynchronous operation failed",
        207_001 => "the card is out of memory",
        507_014 => "an AICore timed out",
        507_018 => "an AICPU exception, whose cause is in the `error detail:` line above",
        507_046 => "a stream timed out",
        507_899 => "a driver error",
        _ => "see the runtime's own lines above",
    }
}

pub(super) fn check(call: &str, code: i32) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Error::Failed { call: call.into(), code }) }
}

/// Returns an [`Error::Invalid`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::simpler::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(super) use require;
