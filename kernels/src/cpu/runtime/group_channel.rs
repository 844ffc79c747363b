//! How the first rank of a group hands the others their shared memory, with ipc-channel.
//!
//! ipc-channel's own way to connect two processes is a socket file in a temporary folder, which a SIGKILL would
//! leave behind. So the ranks inherit a socket pair from the router instead. The first rank has one end, and all the
//! others share the other end, from which each takes one message. Nothing has a name, so there is nothing to clean up
//! and nothing for another user to connect to.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use ipc_channel::TryRecvError;
use ipc_channel::ipc::{self, IpcReceiver, IpcSender, IpcSharedMemory};

use super::shared_memory::SharedMemory;
use crate::deadline::Deadline;
use crate::{Error, Result, Shard};

const ATTEMPTS: usize = 16;

/// One rank's end of its group's socket pair. The first rank only sends, and the others only receive.
pub struct GroupChannel {
    sender: IpcSender<IpcSharedMemory>,
    receiver: IpcReceiver<IpcSharedMemory>,
}

impl GroupChannel {
    /// Makes a channel of an inherited `SOCK_SEQPACKET` socket.
    ///
    /// ipc-channel cannot wrap a descriptor. So this has it open a channel of its own, and then makes both of that
    /// channel's descriptors refer to `socket`. Their numbers are known beforehand, because a new descriptor always
    /// gets the lowest free number. If another thread opens or closes a file just then, the attempt is repeated.
    pub fn adopt(socket: BorrowedFd) -> Result<Self> {
        for _ in 0..ATTEMPTS {
            let lowest_free = [socket.try_clone_to_owned()?, socket.try_clone_to_owned()?];
            let numbers = lowest_free.each_ref().map(AsRawFd::as_raw_fd);
            drop(lowest_free);
            let (sender, receiver) = ipc::channel()?;
            if !numbers.into_iter().all(is_seqpacket_socket) {
                continue;
            }
            for number in numbers {
                // SAFETY: `number` was free a moment ago and is now a socket of the new channel's kind, so it belongs
                // to that channel. It stays open.
                if unsafe { libc::dup3(socket.as_raw_fd(), number, libc::O_CLOEXEC) } < 0 {
                    return Err(io::Error::last_os_error().into());
                }
            }
            return Ok(Self { sender, receiver });
        }
        Err(io::Error::other("ipc-channel has not opened the sockets that were expected").into())
    }

    /// Returns the group's memory, which the first rank makes and sends. Any other rank waits for it, and fails
    /// as soon as the first rank has died, or after `timeout`.
    pub fn share_memory(&self, shard: Shard, timeout: Duration) -> Result<SharedMemory> {
        if shard.is_first() {
            let memory = SharedMemory::for_ranks(shard.ranks)?;
            for _ in 1..shard.ranks {
                self.sender.send(memory.region().clone()).map_err(io::Error::other)?;
            }
            return Ok(memory);
        }
        let mut deadline = Deadline::at(Instant::now() + timeout);
        loop {
            let wait = deadline.left(Instant::now()).min(deadline.slice());
            match self.receiver.try_recv_timeout(wait) {
                Ok(region) => return SharedMemory::from_region(region, shard.ranks),
                Err(TryRecvError::Empty) if wait.is_zero() => return Err(Error::Absent { rank: Some(0) }),
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::IpcError(error)) => return Err(io::Error::other(error).into()),
            }
        }
    }
}

fn is_seqpacket_socket(descriptor: RawFd) -> bool {
    let mut kind: libc::c_int = 0;
    let mut len = size_of_val(&kind) as libc::socklen_t;
    // SAFETY: the call writes at most `len` bytes to `kind`, and only fails on a descriptor that is not open.
    let status = unsafe {
        libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_TYPE, (&raw mut kind).cast(), &raw mut len)
    };
    status == 0 && kind == libc::SOCK_SEQPACKET
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    const LONG: Duration = Duration::from_secs(600);

    /// Returns the first rank's end and the other ranks' end.
    fn connected() -> (GroupChannel, GroupChannel) {
        let (to_others, from_first) = ipc::channel().unwrap();
        let (to_first, from_others) = ipc::channel().unwrap();
        (
            GroupChannel { sender: to_others, receiver: from_others },
            GroupChannel { sender: to_first, receiver: from_first },
        )
    }

    #[test]
    fn all_ranks_of_a_group_get_the_same_memory() {
        let (first, others) = connected();
        let ranks = 8;
        let made = first.share_memory(Shard { rank: 0, ranks }, LONG).unwrap();
        for rank in 1..ranks {
            others.share_memory(Shard { rank, ranks }, LONG).unwrap().arrivals().fetch_add(1, SeqCst);
        }
        assert_eq!(made.arrivals().load(SeqCst), 7);
    }

    #[test]
    fn a_rank_does_not_wait_for_a_first_rank_that_is_silent_or_dead() {
        let (first, others) = connected();
        let shard = Shard { rank: 1, ranks: 2 };
        let silent = others.share_memory(shard, Duration::from_millis(40));
        assert!(matches!(silent, Err(Error::Absent { rank: Some(0) })));
        drop(first);
        assert!(matches!(others.share_memory(shard, LONG), Err(Error::Io(_))));
    }

    #[test]
    fn memory_for_another_number_of_ranks_is_refused() {
        let (first, others) = connected();
        first.share_memory(Shard { rank: 0, ranks: 2 }, LONG).unwrap();
        let error = others.share_memory(Shard { rank: 1, ranks: 3 }, LONG).err().unwrap();
        assert!(error.to_string().contains("not that of 3 ranks"), "{error}");
    }
}
