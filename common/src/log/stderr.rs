//! Standard error, for a reader that may have stopped reading. Lines are then dropped, because a
//! blocked write would freeze the server.

use std::io::{IsTerminal, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};

/// How long a reader that has kept up so far may take to make room.
const PATIENCE_MS: u16 = 500;
/// A pipe that has any room takes this much without blocking.
const PIPE_ATOM_BYTES: usize = 4096;

pub fn write(line: &str) {
    static STALLED: AtomicBool = AtomicBool::new(false);
    let mut stderr = std::io::stderr().lock();
    // A progress bar may be on the line. It draws itself again.
    let erase = if stderr.is_terminal() { "\r\x1b[K" } else { "" };
    for part in [erase, line].concat().as_bytes().chunks(PIPE_ATOM_BYTES) {
        let patience = if STALLED.load(Ordering::Relaxed) { 0 } else { PATIENCE_MS };
        let ready =
            std::iter::repeat_with(|| poll(&mut [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)], patience))
                .find(|ready| *ready != Err(Errno::EINTR));
        let stalled = ready == Some(Ok(0));
        STALLED.store(stalled, Ordering::Relaxed);
        if stalled || stderr.write_all(part).is_err() {
            return;
        }
    }
}
