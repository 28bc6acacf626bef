//! Reading and writing the private memory of another process, by cross-memory attach.

use super::procfs::common_ancestor;
use crate::kernel::bytes::{Access, Bytes, Read, Write};
use nix::errno::Errno;
use std::io;
use std::os::fd::AsRawFd;

/// The most ranges that one `process_vm_readv` or `process_vm_writev` takes.
const MAX_RANGES: usize = 1024;

/// Another process of this user.
#[derive(Clone, Copy)]
pub struct CrossMemory(libc::pid_t);

impl CrossMemory {
    /// The process with this id, if this process may read and write its memory, and finds `cookie`
    /// at `address` there. The cookie is needed because in another PID namespace the id may belong
    /// to some other process.
    ///
    /// # Safety
    /// A peer has offered the word at `address` for this probe, which writes `cookie` back to it.
    /// The word does not change during the call.
    pub unsafe fn reach(id: u32, address: usize, cookie: u64) -> Option<Self> {
        let process = Self(id as libc::pid_t);
        let mut seen = [0u64];
        let word = || [(address, 8)].into_iter();
        // SAFETY: the caller's promise. The write leaves the word's value as it was.
        unsafe {
            process
                .transfer(word(), Bytes::of_mut(&mut seen))
                .ok()
                .filter(|()| seen == [cookie])?;
            process.transfer(word(), Bytes::of(&seen)).ok().map(|()| process)
        }
    }

    /// Fills `dest` from `ranges`, which are addresses and lengths in the other process.
    pub fn read(
        self,
        ranges: impl Iterator<Item = (usize, usize)>,
        dest: Bytes<Write>,
    ) -> io::Result<()> {
        // SAFETY: `dest` is writable, and reading harms no process.
        unsafe { self.transfer(ranges, dest) }
    }

    /// Copies `source` to `ranges`, which are addresses and lengths in the other process.
    ///
    /// # Safety
    /// The process has offered those bytes to its peers.
    pub unsafe fn write(
        self,
        ranges: impl Iterator<Item = (usize, usize)>,
        source: Bytes<Read>,
    ) -> io::Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(ranges, source) }
    }

    /// Reads the other process into `local` if `A` is [`Write`], and otherwise writes `local` to
    /// the other process. One system call moves less than 2 GiB.
    ///
    /// # Safety
    /// As for [`Self::write`], unless the call only reads.
    unsafe fn transfer<A: Access>(
        self,
        mut ranges: impl Iterator<Item = (usize, usize)>,
        local: Bytes<A>,
    ) -> io::Result<()> {
        let call = if A::WRITES { libc::process_vm_readv } else { libc::process_vm_writev };
        let vector = |(address, iov_len)| libc::iovec {
            iov_base: std::ptr::with_exposed_provenance_mut(address),
            iov_len,
        };
        let mut done = 0;
        while done < local.len() {
            let there: Vec<_> = ranges.by_ref().take(MAX_RANGES).map(vector).collect();
            let here = local.part(done, there.iter().map(|range| range.iov_len).sum());
            let here = libc::iovec { iov_base: here.start().cast(), iov_len: here.len() };
            // SAFETY: `here` is within `local`, and the caller vouches for `there`.
            let moved = Errno::result(unsafe {
                call(self.0, &here, 1, there.as_ptr(), there.len() as _, 0)
            })?;
            if moved == 0 || moved as usize != here.iov_len {
                return Err(Errno::EFAULT.into());
            }
            done += here.iov_len;
        }
        Ok(())
    }
}

/// Lets the `peers` access this process's memory on a system where Yama allows that only to a
/// process's ancestors. The right is given to the launcher that they all descend from, and so to
/// its descendants, but not to every process of the user.
pub fn admit(peers: impl Iterator<Item = u32>) {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    if scope.is_ok_and(|scope| scope.trim() == "1")
        && let Some(launcher) = common_ancestor(peers)
    {
        // SAFETY: the request takes a process id, and touches no memory.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::c_ulong::from(launcher), 0, 0, 0) };
    }
}

/// Whether the CPU can read the byte at `address`. It cannot read GPU memory, for example.
pub fn is_readable(address: usize) -> bool {
    // SAFETY: the kernel checks the address, and only reads there.
    io::pipe().map_or(true, |(_reader, writer)| unsafe {
        libc::write(writer.as_raw_fd(), std::ptr::with_exposed_provenance(address), 1) == 1
    })
}
