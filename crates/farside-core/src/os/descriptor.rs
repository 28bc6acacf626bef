//! The file descriptors that the library and UCX hold in the program's process.
//!
//! The descriptor table belongs to the program. The program may have closed its standard streams.
//! It may call `closefrom`, and then get our numbers for files of its own. And it starts children
//! that must not keep our sockets open.
//!
//! So the library *adopts* each of its descriptors: it moves the descriptor to a high number,
//! closes it on exec and in a forked child, and checks before each use that it still refers to the
//! file that was opened.

use crate::sync::lock;
use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Mutex;

/// The lowest number for our descriptors. It leaves the program the lower half of the 1024 numbers
/// that `select` accepts.
const LOWEST_FD: u64 = 512;

/// A file's device and inode.
type FileId = (u64, u64);

/// Each descriptor that has been adopted, until its owner closes it.
static ADOPTED: Mutex<BTreeMap<RawFd, FileId>> = Mutex::new(BTreeMap::new());

fn identity(fd: RawFd) -> Option<FileId> {
    // SAFETY: zeros are a valid `stat`, and on a descriptor that is not open the call just fails.
    unsafe {
        let mut stat: libc::stat = std::mem::zeroed();
        (libc::fstat(fd, &mut stat) == 0).then_some((stat.st_dev, stat.st_ino))
    }
}

/// Moves a new descriptor to a high number, records its file, and returns the number. The caller
/// still has to close the descriptor.
pub fn adopt(fd: OwnedFd) -> RawFd {
    let (soft, _) = limits();
    let moved = [LOWEST_FD.min(soft / 2).max(3), 3].into_iter().find_map(|floor| {
        nix::fcntl::fcntl(&fd, nix::fcntl::FcntlArg::F_DUPFD_CLOEXEC(floor as RawFd)).ok()
    });
    let fd = moved.unwrap_or_else(|| fd.into_raw_fd());
    lock(&ADOPTED).extend(identity(fd).map(|identity| (fd, identity)));
    fd
}

/// Whether `fd` was adopted, and the program has closed it since. The number may now be one of the
/// program's files.
pub fn is_lost(fd: RawFd) -> bool {
    lock(&ADOPTED).get(&fd).is_some_and(|&opened| identity(fd) != Some(opened))
}

/// Forgets `fd`, which its owner is about to close. Returns false if the program has closed the
/// descriptor already, in which case the owner must leave the number alone.
pub fn disown(fd: RawFd) -> bool {
    lock(&ADOPTED).remove(&fd).is_none_or(|opened| identity(fd) == Some(opened))
}

/// Closes every adopted descriptor.
///
/// # Safety
/// This process is a newly forked child, and uses no adopted descriptor that it borrowed earlier.
pub unsafe fn close_in_child() {
    // A thread that held the lock does not exist in the child.
    let Ok(adopted) = ADOPTED.try_lock() else { return };
    for (&fd, _) in adopted.iter().filter(|&(&fd, &opened)| identity(fd) == Some(opened)) {
        // SAFETY: the descriptor is still ours, and a `Descriptor` finds out that it is closed.
        unsafe { libc::close(fd) };
    }
}

/// An adopted descriptor that the library owns, but that the program may close at any time.
pub struct Descriptor {
    fd: RawFd,
    opened: Option<FileId>,
}

impl Descriptor {
    /// The descriptor, unless the program has closed it.
    pub fn get(&self) -> io::Result<BorrowedFd<'_>> {
        if identity(self.fd) != self.opened {
            return Err(io::Error::other(
                "the program has closed the library's file descriptors; close descriptors before init",
            ));
        }
        // SAFETY: the descriptor is open, and `self` closes it only when dropped.
        Ok(unsafe { BorrowedFd::borrow_raw(self.fd) })
    }
}

impl From<OwnedFd> for Descriptor {
    fn from(fd: OwnedFd) -> Self {
        let fd = adopt(fd);
        Self { fd, opened: identity(fd) }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if self.get().is_ok() && disown(self.fd) {
            // SAFETY: the descriptor is still ours.
            drop(unsafe { OwnedFd::from_raw_fd(self.fd) });
        }
    }
}

/// Opens a placeholder on each of descriptors 0 to 2 that is closed, until the result is dropped.
/// So no file that is opened during start-up can become a standard stream. Reading or writing a
/// placeholder fails, as it would on the closed descriptor.
pub fn fill_standard_streams() -> Vec<File> {
    let closed = (0..3).filter(|&fd| identity(fd).is_none());
    let placeholder = |_| File::options().read(true).custom_flags(libc::O_PATH).open("/").ok();
    closed.filter_map(placeholder).filter(|file| file.as_raw_fd() < 3).collect()
}

/// The soft and the hard limit on this process's descriptors.
pub fn limits() -> (u64, u64) {
    getrlimit(RLIMIT_NOFILE).unwrap_or((0, 0))
}

/// Raises the soft limit to `count`, or as far as the hard limit allows.
pub fn allow(count: u64) {
    let (soft, hard) = limits();
    if soft < count.min(hard) {
        let _ = setrlimit(RLIMIT_NOFILE, count.min(hard), hard);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_that_the_program_has_taken_over_is_neither_used_nor_closed() {
        let ours = Descriptor::from(OwnedFd::from(tempfile::tempfile().unwrap()));
        let (number, theirs) = (ours.get().unwrap().as_raw_fd(), tempfile::tempfile().unwrap());
        // SAFETY: `dup2` replaces this test's own descriptor, and `replaced` then owns the number.
        let replaced = unsafe { OwnedFd::from_raw_fd(libc::dup2(theirs.as_raw_fd(), number)) };
        assert!(ours.get().is_err());
        drop(ours);
        assert_eq!(identity(replaced.as_raw_fd()), identity(theirs.as_raw_fd()));
    }
}
