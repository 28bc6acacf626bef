//! A pipe that has the kernel kill a PE's process group when `oshrun` ends, however it ends.
//!
//! When one end of a pipe closes, the kernel signals the owner of the other end. `oshrun` holds both ends,
//! and the group owns both, so it does not matter which closes first. The PE holds neither, so its
//! children inherit nothing, and closing its descriptors does not cut it loose.

use nix::unistd::Pid;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

/// Dropping it kills the group that has armed it.
pub struct Lifeline([OwnedFd; 2]);

impl Lifeline {
    pub fn new() -> std::io::Result<Self> {
        std::io::pipe().map(|(reader, writer)| Self([reader.into(), writer.into()]))
    }

    /// What the leader of a new group calls between fork and exec. It only makes system calls.
    pub fn arming(&self) -> impl Fn() -> nix::Result<()> + use<> {
        let ends = self.0.each_ref().map(AsRawFd::as_raw_fd);
        move || ends.into_iter().try_for_each(arm)
    }
}

fn arm(end: RawFd) -> nix::Result<()> {
    const F_SETSIG: i32 = 10;
    let group = -Pid::this().as_raw();
    for (request, value) in
        [(libc::F_SETOWN, group), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)]
    {
        // SAFETY: each of these requests takes an integer, and touches no memory.
        nix::errno::Errno::result(unsafe { libc::fcntl(end, request, value) })?;
    }
    Ok(())
}
