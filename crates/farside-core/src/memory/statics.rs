//! The executable's variables as a region.
//!
//! The variables' pages are copied into the node's shared file, and the file is then mapped in
//! their place. The program keeps its addresses, and a peer reaches the variables as fast as it
//! reaches the heap.

use super::symmetric::{Offset, Span, SymmetricRegion};
use crate::kernel::bytes::{Access, Bytes, Read};
use crate::os::executable::{Segments, Writable};
use crate::os::mapping::{LARGEST_PAGE, Mapping, Sharing, page_size};
use crate::os::pause::with_others_paused;
use crate::os::threads::with_signals_blocked;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The static data of every PE.
pub struct Statics {
    region: SymmetricRegion,
    /// The offset of the hull's first byte.
    first_offset: Offset,
    segments: Segments,
    is_shared: AtomicBool,
}

/// The addresses from a program's first variable to its last.
pub fn hull(segments: &Segments) -> Range<usize> {
    let pages = || segments.writable().iter().map(|segment| &segment.pages);
    pages().next().map_or(0, |first| first.start)..pages().next_back().map_or(0, |last| last.end)
}

/// The offset of a hull that starts at this address of the executable's file. A node with larger
/// pages has a hull that starts earlier, and must give each variable the same offset.
fn first_offset(start: usize) -> Offset {
    Offset(Offset::STATICS.0 + (start % LARGEST_PAGE) as u64)
}

impl Statics {
    /// Reserves `region` for the program's variables. Each PE's part of it is as long as the
    /// [`hull`].
    pub fn new(region: SymmetricRegion, segments: Segments) -> Self {
        assert!(hull(&segments).len() <= region.stride());
        let start = hull(&segments).start;
        let first_offset = first_offset(start.wrapping_sub(segments.base));
        let region = region.known_at(start, first_offset);
        Self { region, first_offset, segments, is_shared: AtomicBool::new(false) }
    }

    /// The address of the variable at `offset`, if that is an offset in static data.
    #[inline]
    pub(super) fn address_of(&self, offset: Offset) -> Option<usize> {
        Some(self.region.start() + offset.0.checked_sub(self.first_offset.0)? as usize)
    }

    pub(super) fn region(&self) -> &SymmetricRegion {
        &self.region
    }

    #[inline]
    pub(super) fn is_shared(&self) -> bool {
        self.is_shared.load(Relaxed)
    }

    /// The pages that peers can reach: none until [`Self::share`].
    pub fn shared(&self) -> impl Iterator<Item = Range<usize>> {
        let is_shared = self.is_shared.load(Relaxed);
        self.segments
            .writable()
            .iter()
            .filter(move |_| is_shared)
            .map(|segment| segment.pages.clone())
    }

    /// `None` unless `address` is in the program's constants. Then the inner value is the span, or
    /// `None` if the access is a write or runs past the constants.
    pub(super) fn constant<A: Access>(
        &self,
        address: usize,
        len: usize,
    ) -> Option<Option<Span<'_, A>>> {
        let range = self.segments.constant().iter().find(|range| range.contains(&address))?;
        let allowed = !A::WRITES && len <= range.end - address;
        Some(allowed.then(|| self.region.span_of_constant(address, len)))
    }

    /// Moves the variables into the region, unless they are there already. Only one thread at a
    /// time may call this.
    pub fn share(&self) -> io::Result<()> {
        if self.is_shared.load(Relaxed) {
            return Ok(());
        }
        // Nothing is allocated or freed between the copy and the mapping. Another thread may be
        // paused inside the allocator, and in a statically linked program the allocator's own state
        // is among the variables.
        let pagemap = File::open("/proc/self/pagemap").ok();
        let move_one = |segment: &Writable| {
            // SAFETY: each page is one of the segment's.
            each_touched_page(segment, pagemap.as_ref(), |page| unsafe { self.save(page) })?;
            // SAFETY: the file now holds what the pages hold. No other thread and no signal handler
            // is running.
            unsafe { self.region.map_own(segment.pages.clone(), Sharing::Shared) }
        };
        let moved = with_signals_blocked(|| {
            with_others_paused(|| self.segments.writable().iter().try_for_each(move_one))
        });
        self.is_shared.store(moved.is_ok(), Relaxed);
        moved
    }

    /// Copies a page to the file unless it is all zeros. This avoids the C library's wrappers, in
    /// which AddressSanitizer would report the reads of the gaps between variables.
    ///
    /// # Safety
    /// `page` is the address of a page in one of the writable segments.
    unsafe fn save(&self, page: usize) -> io::Result<()> {
        let words = std::ptr::with_exposed_provenance::<u64>(page);
        let len = page_size();
        // SAFETY: the page belongs to a loaded segment.
        if (0..len / 8).all(|word| unsafe { words.add(word).read_volatile() } == 0) {
            return Ok(());
        }
        let (fd, offset) = (self.region.file().fd()?.as_raw_fd(), self.region.file_offset(page));
        // SAFETY: the kernel only reads the page.
        let written = unsafe { libc::syscall(libc::SYS_pwrite64, fd, words, len, offset) };
        if written == len as i64 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// A private copy of the variables, for a child that is about to be forked.
    pub fn snapshot(&self) -> Snapshot {
        // In a statically linked program the copy holds the allocator's state, so allocate first.
        let mut copies = Vec::with_capacity(self.segments.writable().len());
        copies.extend(self.shared().map(|pages| self.copy_of(pages).ok()));
        Snapshot(copies)
    }

    fn copy_of(&self, pages: Range<usize>) -> io::Result<Mapping> {
        let copy = Mapping::private(pages.len())?;
        let skip = pages.start - self.region.start();
        for touched in self.region.touched(skip..skip + pages.len(), page_size()) {
            // Read through the mapping that peers use, where AddressSanitizer does not guard the
            // gaps between variables.
            let source: Bytes<Read> =
                self.region.own_in_view(self.region.start() + touched.start, touched.len());
            copy.bytes().part(touched.start - skip, touched.len()).copy_from(source);
        }
        Ok(copy)
    }

    /// In a forked child, replaces the shared variables with the child's own copy.
    ///
    /// # Safety
    /// This is the child's only thread, and `snapshot` was taken just before the fork.
    pub unsafe fn unshare(&self, mut snapshot: Snapshot) {
        for (pages, copy) in self.shared().zip(&mut snapshot.0) {
            // SAFETY: the copy holds what the pages held at the fork. If there is no copy, the
            // child's writes are still private, though it sees the parent's changes to pages that
            // it has not written.
            unsafe {
                if copy.take().is_none_or(|copy| copy.move_to(pages.start).is_err()) {
                    let _ = self.region.map_own(pages, Sharing::Private);
                }
            }
        }
    }
}

/// A copy of each writable segment, or `None` where there was no memory for the copy.
pub struct Snapshot(Vec<Option<Mapping>>);

/// Calls `visit` for each page that may hold anything but zeros. Reading a huge `.bss` to find out
/// would take long, so this asks the kernel's `pagemap` which pages have been touched. If the
/// kernel does not say, every page is visited.
fn each_touched_page(
    segment: &Writable,
    pagemap: Option<&File>,
    mut visit: impl FnMut(usize) -> io::Result<()>,
) -> io::Result<()> {
    const PRESENT_OR_SWAPPED: u64 = 3 << 62;
    const BATCH: usize = 256;
    let page = page_size();
    for first in segment.pages.clone().step_by(BATCH * page) {
        let mut entries = [0u64; BATCH];
        let offset = (first / page * 8) as u64;
        let is_known = pagemap.is_some_and(|map| {
            map.read_exact_at(bytemuck::bytes_of_mut(&mut entries), offset).is_ok()
        });
        for (address, entry) in (first..segment.pages.end).step_by(page).zip(&entries) {
            if !is_known || address < segment.zeros_from || entry & PRESENT_OR_SWAPPED != 0 {
                visit(address)?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_variable_has_the_same_offset_at_every_page_size() {
        for (first_variable, variable) in [(0x2_0000, 0x2_0008), (0x1_d9f8, 0x3_1234)] {
            let offsets = [4 << 10, 16 << 10, 64 << 10].map(|page| {
                let hull = first_variable / page * page;
                super::first_offset(hull).0 as usize + (variable - hull)
            });
            assert_eq!(offsets, [offsets[0]; 3]);
        }
    }
}
