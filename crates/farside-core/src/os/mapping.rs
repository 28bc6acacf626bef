//! Owned ranges of the address space.

use crate::kernel::bytes::{Bytes, Write};
use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, c_int, c_void};
use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::os::fd::{AsRawFd, BorrowedFd};

const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

/// A multiple of the page size of every system, since the nodes of a job may differ in that.
pub const LARGEST_PAGE: usize = 64 << 10;

/// Whether all these bytes are still in the address space.
pub fn is_mapped(bytes: Bytes<crate::kernel::bytes::Read>) -> bool {
    let lead = bytes.start().addr() % page_size();
    // SAFETY: with this flag the call only looks the pages up.
    unsafe {
        libc::msync(bytes.start().wrapping_sub(lead).cast(), lead + bytes.len(), libc::MS_ASYNC)
            == 0
    }
}

/// The bytes in a page.
pub fn page_size() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The bytes in a huge page: what one page of 8-byte page-table entries maps. That is 2 MiB where
/// pages are 4 KiB, and 512 MiB where they are 64 KiB.
pub fn huge_page_size() -> usize {
    page_size() / 8 * page_size()
}

/// Asks that the byte at `offset` of a mapping lie at a multiple of `align`.
#[derive(Clone, Copy)]
pub struct Alignment {
    /// A whole number of pages.
    pub offset: usize,
    /// A power of two.
    pub align: usize,
}

impl Alignment {
    /// No requirement beyond starting on a page.
    pub const ANY: Self = Self { offset: 0, align: 1 };
}

/// The `madvise` requests that are sound on any part of a [`Mapping`].
#[derive(Clone, Copy)]
#[repr(i32)]
enum Advice {
    Dump = libc::MADV_DODUMP,
    DontDump = libc::MADV_DONTDUMP,
    Collapse = libc::MADV_COLLAPSE,
    Remove = libc::MADV_REMOVE,
}

/// Readable and writable pages, unmapped on drop. `mmap` refuses a length of 0, so a mapping is
/// never empty, and it starts at a page boundary other than null.
pub struct Mapping {
    start: usize,
    len: usize,
}

impl Mapping {
    /// Private zeroed pages, which cost nothing until touched.
    pub fn private(len: usize) -> io::Result<Self> {
        Self::anonymous(len, READ_WRITE)
    }

    /// Zeroed pages that are never unmapped, for a device to pin. They are shared memory, so that the process keeps
    /// the pinned pages after a fork.
    pub fn leaked_for_device(len: usize) -> io::Result<Bytes<'static, Write>> {
        let flags = libc::MAP_SHARED | MAP_ANONYMOUS;
        // SAFETY: the kernel picks unused addresses.
        let start = checked(unsafe { libc::mmap(pointer(0), len, READ_WRITE, flags, -1, 0) })?;
        Ok(Box::leak(Box::new(Self { start, len })).bytes())
    }

    fn anonymous(len: usize, protection: c_int) -> io::Result<Self> {
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        // SAFETY: the kernel picks unused addresses.
        let start = checked(unsafe { libc::mmap(pointer(0), len, protection, flags, -1, 0) })?;
        Ok(Self { start, len })
    }

    /// Maps whole pages of a file as shared memory. Core dumps leave the pages out, since dumping
    /// an untouched page would allocate it. Panics if `at` breaks the rules of its fields.
    pub fn shared(fd: BorrowedFd, offset: usize, len: usize, at: Alignment) -> io::Result<Self> {
        // Any other alignment could put the fixed mapping below outside the reserved addresses.
        assert!(at.align.is_power_of_two() && at.offset.is_multiple_of(page_size()));
        let slack = at.align.saturating_sub(page_size());
        let reserved = Self::anonymous(len.saturating_add(slack), libc::PROT_NONE)?;
        let start =
            reserved.start + reserved.start.wrapping_add(at.offset).wrapping_neg() % at.align;
        let end = start + len;
        let margins = [reserved.start..start, end..reserved.start + reserved.len];
        std::mem::forget(reserved);
        for margin in margins {
            drop(Self { start: margin.start, len: margin.len() });
        }
        let mapping = Self { start, len };
        // SAFETY: `mapping` owns these addresses, and nothing uses them yet.
        unsafe { map_over(start..end, fd, offset, Sharing::Shared) }?;
        mapping.undump(0..len);
        Ok(mapping)
    }

    /// The lowest address.
    #[inline]
    pub fn start(&self) -> usize {
        self.start
    }

    /// All of the pages.
    #[inline]
    pub fn bytes(&self) -> Bytes<'_, Write> {
        // SAFETY: the pages stay mapped while `self` is borrowed, and the only references into them
        // are to atomics.
        unsafe { Bytes::new(pointer(self.start).cast(), self.len) }
    }

    /// The address and the length of these offsets. Panics if they are not all inside the mapping,
    /// and so does every method that takes offsets.
    fn locate(&self, offsets: Range<usize>) -> (*mut c_void, usize) {
        let bytes = self.bytes().part(offsets.start, offsets.len());
        (bytes.start().cast(), bytes.len())
    }

    /// Makes the pages at these offsets readable and writable again.
    pub fn allow_access(&self, offsets: Range<usize>) -> io::Result<()> {
        let (start, len) = self.locate(offsets);
        // SAFETY: the pages are this mapping's, and the call changes no contents.
        let status = unsafe { libc::mprotect(start, len, READ_WRITE) };
        Ok(nix::errno::Errno::result(status).map(drop)?)
    }

    /// Makes any access to the pages at these offsets raise SIGSEGV.
    ///
    /// # Safety
    /// No reference points into the pages, and none is made before [`Self::allow_access`].
    pub unsafe fn forbid_access(&self, offsets: Range<usize>) -> io::Result<()> {
        let (start, len) = self.locate(offsets);
        // SAFETY: the pages are this mapping's, and the caller vouches that nothing refers to them.
        let status = unsafe { libc::mprotect(start, len, libc::PROT_NONE) };
        Ok(nix::errno::Errno::result(status).map(drop)?)
    }

    /// Includes the pages at these offsets in core dumps.
    pub fn dump(&self, offsets: Range<usize>) {
        self.advise(offsets, Advice::Dump);
    }

    /// Leaves the pages at these offsets out of core dumps.
    pub fn undump(&self, offsets: Range<usize>) {
        self.advise(offsets, Advice::DontDump);
    }

    /// Asks the kernel to merge the small pages at this offset into one huge page, and returns
    /// whether it did. At least one of the small pages must have memory already.
    pub fn make_huge(&self, offset: usize) -> bool {
        self.advise(offset..offset + huge_page_size(), Advice::Collapse)
    }

    /// How many of the small pages in the huge page at this offset have memory.
    pub fn resident(&self, offset: usize) -> usize {
        let (start, len) = self.locate(offset..offset + huge_page_size());
        let mut pages = vec![0u8; len / page_size()];
        // SAFETY: the call writes one byte for each page.
        unsafe { libc::mincore(start, len, pages.as_mut_ptr()) };
        pages.iter().filter(|&page| page & 1 == 1).count()
    }

    /// Returns the memory behind these pages of a shared file to the system, and returns whether
    /// that worked. The pages then read as zeros. UCX and MPI libraries hook this `madvise` call,
    /// and drop the pages from their registration caches.
    pub fn remove(&self, offsets: Range<usize>) -> bool {
        self.advise(offsets, Advice::Remove)
    }

    /// Returns whether the kernel took the advice.
    fn advise(&self, offsets: Range<usize>, advice: Advice) -> bool {
        let (start, len) = self.locate(offsets);
        // SAFETY: the pages are this mapping's, and stay accessible. `Remove` zeroes them as a
        // peer's put could, which is allowed because they are only handed out as `Bytes` or as
        // atomics.
        unsafe { libc::madvise(start, len, advice as c_int) == 0 }
    }

    /// Moves the pages to `address`, where they stay mapped until the process ends.
    ///
    /// # Safety
    /// The process can continue with these pages in place of whatever is mapped at `address`.
    pub unsafe fn move_to(self, address: usize) -> io::Result<()> {
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        let (from, to) = (pointer(self.start), pointer(address));
        // This is a raw system call because UCX 1.13 hooks the C library's `mremap` and loses the
        // last argument.
        // SAFETY: `self` owns the source, and the caller vouches for the destination.
        checked(unsafe { libc::syscall(libc::SYS_mremap, from, self.len, self.len, flags, to) }
            as *mut c_void)?;
        std::mem::forget(self);
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: `self` owns the pages, and every borrow of them has ended.
            unsafe { libc::munmap(pointer(self.start), self.len) };
        }
    }
}

/// Whether writes to a mapping reach its file.
#[derive(Clone, Copy)]
pub enum Sharing {
    /// Writes reach the file.
    Shared,
    /// Writes go to this process's own copy of the page.
    Private,
}

/// Replaces the pages at `addresses` with those of a file.
///
/// # Safety
/// The process can continue with the file's contents in place of whatever is mapped at `addresses`.
pub unsafe fn map_over(
    addresses: Range<usize>,
    fd: BorrowedFd,
    offset: usize,
    sharing: Sharing,
) -> io::Result<()> {
    let flags = MAP_FIXED
        | match sharing {
            Sharing::Shared => MAP_SHARED,
            Sharing::Private => MAP_PRIVATE | MAP_NORESERVE,
        };
    let (start, len) = (pointer(addresses.start), addresses.len());
    // SAFETY: the caller's promise.
    checked(unsafe { libc::mmap(start, len, READ_WRITE, flags, fd.as_raw_fd(), offset as i64) })?;
    Ok(())
}

fn pointer(address: usize) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(address)
}

fn checked(start: *mut c_void) -> io::Result<usize> {
    if start == libc::MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    Ok(start.expose_provenance())
}

/// A type that can live in memory which other processes write.
///
/// # Safety
/// The type consists of atomic integers alone.
pub unsafe trait Atomics: Sync {}

// SAFETY: it is an atomic integer.
unsafe impl Atomics for std::sync::atomic::AtomicU64 {}

/// A mapping viewed as an array.
pub struct SharedArray<T> {
    mapping: Mapping,
    elements: PhantomData<T>,
}

impl<T: Atomics> From<Mapping> for SharedArray<T> {
    fn from(mapping: Mapping) -> Self {
        // A mapping is aligned to a page, and no page is shorter than 4 KiB.
        const { assert!(size_of::<T>() > 0 && align_of::<T>() <= 4096) };
        Self { mapping, elements: PhantomData }
    }
}

impl<T: Atomics> Deref for SharedArray<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        let Mapping { start, len } = self.mapping;
        // SAFETY: the pages are aligned and stay mapped, and atomics allow any bits and any writer.
        unsafe { std::slice::from_raw_parts(pointer(start).cast(), len / size_of::<T>()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::fd::AsFd;
    use std::panic::catch_unwind;
    use std::sync::atomic::AtomicU64;

    fn shared(len: usize, at: Alignment) -> io::Result<Mapping> {
        Mapping::shared(tempfile::tempfile()?.as_fd(), 0, len, at)
    }

    #[test]
    fn offsets_outside_the_mapping_are_refused() {
        let page = page_size();
        let mapping = Mapping::private(page).unwrap();
        assert!(mapping.allow_access(0..page).is_ok() && mapping.allow_access(page..page).is_ok());
        for offsets in [0..page + 1, page..2 * page, usize::MAX - page..usize::MAX] {
            assert!(catch_unwind(|| mapping.allow_access(offsets.clone())).is_err());
            // SAFETY: nothing refers to the mapping.
            assert!(catch_unwind(|| unsafe { mapping.forbid_access(offsets.clone()) }).is_err());
            assert!(catch_unwind(|| mapping.dump(offsets.clone())).is_err());
            assert!(catch_unwind(|| mapping.undump(offsets.clone())).is_err());
            assert!(catch_unwind(|| mapping.remove(offsets.clone())).is_err());
        }
        assert!(catch_unwind(|| mapping.make_huge(0)).is_err());
        assert!(catch_unwind(|| mapping.resident(0)).is_err());
    }

    #[test]
    fn a_valid_alignment_is_met_and_any_other_is_refused() {
        let (page, huge) = (page_size(), huge_page_size());
        for offset in [0, page, huge + 3 * page, page.wrapping_neg()] {
            let mapping = shared(page, Alignment { offset, align: huge }).unwrap();
            assert!(mapping.start().wrapping_add(offset).is_multiple_of(huge));
        }
        for (offset, align) in [(0, 0), (0, page + 1), (8, huge)] {
            assert!(catch_unwind(|| shared(page, Alignment { offset, align })).is_err());
        }
    }

    #[test]
    fn a_mapping_is_never_empty_and_its_length_never_wraps() {
        assert!(Mapping::private(0).is_err());
        for at in [Alignment::ANY, Alignment { offset: 0, align: huge_page_size() }] {
            assert!(shared(0, at).is_err() && shared(page_size().wrapping_neg(), at).is_err());
        }
    }

    #[test]
    fn an_array_holds_only_whole_elements() {
        for (bytes, elements) in [(7, 0), (8, 1), (23, 2)] {
            let array = SharedArray::<AtomicU64>::from(Mapping::private(bytes).unwrap());
            assert_eq!(array.len(), elements);
        }
    }
}
