//! A timer that one thread sleeps on, and that others can set without waking it.

use super::descriptor::Descriptor;
use nix::errno::Errno;
use nix::sys::time::TimeSpec;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;

pub struct Timer(Descriptor);

impl Timer {
    pub fn new() -> io::Result<Self> {
        // SAFETY: on success the call returns a new descriptor.
        unsafe {
            let fd = Errno::result(libc::timerfd_create(libc::CLOCK_MONOTONIC, libc::TFD_CLOEXEC))?;
            Ok(Self(OwnedFd::from_raw_fd(fd).into()))
        }
    }

    /// Replaces the deadline, and returns the descriptor that becomes readable then, unless the program has closed it.
    pub fn set(&self, delay: Duration) -> Option<BorrowedFd<'_>> {
        let [it_interval, it_value] =
            [Duration::ZERO, delay].map(|time| *TimeSpec::from(time).as_ref());
        let fd = self.0.get().ok()?;
        // SAFETY: the call only reads the times.
        let status = unsafe {
            libc::timerfd_settime(
                fd.as_raw_fd(),
                0,
                &libc::itimerspec { it_interval, it_value },
                std::ptr::null_mut(),
            )
        };
        (status == 0).then_some(fd)
    }
}
