//! A pipe that makes the kernel kill a PE's process group when `oshrun` exits, even by SIGKILL.
//!
//! When one end of a pipe closes, the kernel signals the `F_SETOWN` owner of the other end if that
//! end has `O_ASYNC`. `oshrun` holds both descriptors and the PE's group is the owner of both, so
//! it does not matter which closes first. The PE holds neither descriptor, so its children inherit
//! nothing, and it cannot escape by closing its descriptors.

use nix::unistd::Pid;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

/// Dropping this kills the process group that has armed it.
pub struct KillPipe([OwnedFd; 2]);

impl KillPipe {
    pub fn new() -> std::io::Result<Self> {
        std::io::pipe().map(|(reader, writer)| Self([reader.into(), writer.into()]))
    }

    /// Returns the function that arms the pipe. The leader of the new group calls it between fork
    /// and exec, which is safe because it only makes system calls.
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
