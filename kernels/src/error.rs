//! What can go wrong on a device.

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The model or a setting asks for something that this device cannot do.
    #[error("{0}")]
    Unsupported(String),
    #[error("cannot reserve {bytes} bytes of memory")]
    OutOfHostMemory { bytes: usize, source: std::io::Error },
    /// An accelerator's own memory has run out.
    #[error(transparent)]
    OutOfDeviceMemory(Cause),
    /// The absent `rank` is counted within its group.
    #[error("another rank did not join a collective before the step's deadline")]
    Absent { rank: Option<usize> },
    /// A device or its vendor's library has failed in any other way.
    #[error(transparent)]
    Fault(Cause),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;
