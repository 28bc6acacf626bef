//! The one anonymous file that holds all of a node's shared memory.

use super::descriptor::Descriptor;
use super::mapping::{Alignment, Mapping, huge_page_size, page_size};
use nix::fcntl::{FallocateFlags, FcntlArg, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::{Mode, fchmod};
use nix::unistd::{Pid, Whence, lseek};
use std::io;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};

/// A sparse file with no name, which vanishes with the last process that holds it.
///
/// Every PE maps the same sections in the same order, so they agree on the offsets.
pub struct SharedFile {
    fd: Descriptor,
    end: AtomicUsize,
}

impl SharedFile {
    /// Creates an empty file that only this user can open.
    pub fn create() -> io::Result<Self> {
        let fd = memfd_create(c"farside", MFdFlags::MFD_CLOEXEC)?;
        fchmod(&fd, Mode::S_IRUSR | Mode::S_IWUSR)?;
        Ok(fd.into())
    }

    /// The file's descriptor. Fails if the program has closed it, though existing mappings stay
    /// usable even then.
    pub fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        self.fd.get()
    }

    /// How many more bytes the file can grow by under `ulimit -f`.
    pub fn room(&self) -> usize {
        let limit = getrlimit(Resource::RLIMIT_FSIZE).map_or(u64::MAX, |(soft, _)| soft);
        (limit as usize).saturating_sub(self.end.load(Ordering::Relaxed))
    }

    /// Maps the file's next `len` bytes as a new section. Returns the mapping and its offset in the
    /// file.
    pub fn map_section(&self, len: usize, align: Alignment) -> io::Result<(Mapping, usize)> {
        // A huge page must be aligned both in the file and in memory.
        let (page, huge) = (page_size(), huge_page_size());
        let offset = self.end().next_multiple_of(if align.align >= huge { huge } else { page });
        let len = len.max(1).next_multiple_of(page);
        let end = offset + len + page;
        // Growing past the limit would raise SIGXFSZ.
        if end - self.end() > self.room() {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let mapping = Mapping::shared(self.fd()?, offset, len, align)?;
        // Allocating a page grows the file. Unlike `ftruncate`, that cannot shrink a file which a
        // faster PE has grown further. The page lies past the section, because it lands in the NUMA
        // domain of whichever PE comes first.
        self.commit(end - 1..end)?;
        self.end.store(end, Ordering::Relaxed);
        Ok((mapping, offset))
    }

    /// Where the next section starts.
    pub fn end(&self) -> usize {
        self.end.load(Ordering::Relaxed)
    }

    /// Discards the sections from `offset` on, so that the next section starts there. Nothing may
    /// have been written to them.
    pub fn rewind(&self, offset: usize) {
        self.end.store(offset, Ordering::Relaxed);
    }

    /// Backs a range with memory, so that touching it cannot fail later.
    pub fn commit(&self, range: Range<usize>) -> io::Result<()> {
        // A signal makes `fallocate` undo all its work, so each call must be short enough to finish
        // between two signals of a profiler.
        const STEP: usize = 1 << 20;
        for start in range.clone().step_by(STEP) {
            self.allocate(FallocateFlags::empty(), start..range.end.min(start + STEP))?;
        }
        Ok(())
    }

    /// Returns a range's memory to the system. The range then reads as zeros.
    pub fn release(&self, range: Range<usize>) -> io::Result<()> {
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        self.allocate(punch, range)
    }

    fn allocate(&self, mode: FallocateFlags, range: Range<usize>) -> io::Result<()> {
        loop {
            match fallocate(self.fd()?, mode, range.start as i64, range.len() as i64) {
                Err(nix::Error::EINTR) => {}
                result => return Ok(result?),
            }
        }
    }

    /// Pieces of `range`, each at most `step` bytes long, that together cover all its touched
    /// pages. The rest of the range reads as zeros. The iterator does not allocate.
    pub fn touched(&self, range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> {
        let fd = self.fd().ok();
        let mut next = range.start;
        std::iter::from_fn(move || {
            let start = match fd.map(|fd| lseek(fd, next as i64, Whence::SeekData)) {
                Some(Ok(start)) => start as usize,
                Some(Err(nix::Error::ENXIO)) => return None,
                _ => next,
            };
            next = range.end.min(start + step);
            (start < range.end).then_some(start..next)
        })
    }

    /// Locks the file's byte `index`. The kernel drops the lock however this process ends, so peers
    /// can tell from it that the process is alive.
    pub fn claim(&self, index: usize) -> io::Result<()> {
        fcntl(self.fd()?, FcntlArg::F_SETLK(&byte_lock(index)))?;
        Ok(())
    }

    /// The process that has locked byte `index` with [`Self::claim`], unless that is this process
    /// or none.
    pub fn lock_holder(&self, index: usize) -> io::Result<Option<Pid>> {
        let mut lock = byte_lock(index);
        fcntl(self.fd()?, FcntlArg::F_GETLK(&mut lock))?;
        Ok((lock.l_type != libc::F_UNLCK as i16).then(|| Pid::from_raw(lock.l_pid)))
    }
}

fn byte_lock(index: usize) -> libc::flock {
    libc::flock {
        l_type: libc::F_WRLCK as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: index as i64,
        l_len: 1,
        l_pid: 0,
    }
}

impl From<OwnedFd> for SharedFile {
    fn from(fd: OwnedFd) -> Self {
        Self { fd: fd.into(), end: AtomicUsize::new(0) }
    }
}
