//! A job whose PEs get the node's shared memory straight from their parent, with no launcher.

use super::Seat;
use crate::error::{Error, Result};
use crate::pe::Pe;
use crate::sys::file::SharedFile;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::Signal;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

/// Holds the file's descriptor, the PE and the job's size.
const VARIABLE: &str = "FARSIDE_SEAT";

/// Has `command` start as `pe` of `size`, on `file`. The PE is killed if the calling thread ends.
pub fn bequeath(
    command: &mut Command,
    file: &SharedFile,
    pe: Pe,
    size: usize,
) -> std::io::Result<()> {
    let fd = file.as_fd().try_clone_to_owned()?;
    command.env(VARIABLE, format!("{} {} {size}", fd.as_raw_fd(), pe.0));
    // A launcher of the parent is not the PE's.
    command.env_remove("PMI_FD").env_remove("PMI_SIZE").env_remove("OMPI_COMM_WORLD_SIZE");
    command.env("PMI_RANK", pe.0.to_string());
    let prepare = move || {
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        Ok(fcntl(&fd, FcntlArg::F_SETFD(FdFlag::empty())).map(drop)?)
    };
    // SAFETY: `prepare` only makes system calls: it neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
    Ok(())
}

/// The seat that this process was left, if it was left one.
pub(super) fn seat() -> Result<Option<Seat>> {
    let Ok(value) = std::env::var(VARIABLE) else { return Ok(None) };
    let take = || {
        let numbers: Vec<u16> =
            value.split(' ').map(|word| word.parse().ok()).collect::<Option<_>>()?;
        let [fd, me, size] =
            numbers.try_into().ok().filter(|&[_, me, size]: &[u16; 3]| me < size)?;
        let name = std::fs::read_link(format!("/proc/self/fd/{fd}")).ok()?;
        name.to_str()?.starts_with("/memfd:farside").then_some(())?;
        // SAFETY: it is open, and the parent left it for this use alone. It is never closed, since
        // closing any descriptor of the file would drop this PE's claim.
        let fd = unsafe { BorrowedFd::borrow_raw(fd.into()) };
        // The flag keeps programs that this PE runs from taking its seat.
        fcntl(fd, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).ok()?;
        Some(Seat {
            me: Pe(me.into()),
            size: size.into(),
            file: fd.try_clone_to_owned().ok()?.into(),
        })
    };
    let expected = "a seat in a job; unset it in programs that a PE of a test starts";
    take().map(Some).ok_or(Error::BadVariable { name: VARIABLE, value, expected })
}
