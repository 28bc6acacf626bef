//! The pool: shared memory that each PE allocates by itself, and that its node's PEs can map.
//!
//! It is the last section of the node's file. A PE's part is mapped only where it is used, in pieces
//! that double in length. A piece is never unmapped, so an address of the pool stays valid for good.
//!
//! Freeing a large block punches a hole in the file, so its addresses get new pages later. A registration
//! cache, such as UCX's or Open MPI's, would go on using the old pages: its hooks see `madvise` and
//! `munmap`, and neither `fallocate` nor another process. Invariant: before a process gives the program an
//! address in a part, it has called `madvise` on all its views of each hole that was punched there.

use super::allocator::Allocator;
use crate::error::{Error, Result, cannot};
use crate::kernel::bytes::{Bytes, Write};
use crate::os::file::SharedFile;
use crate::os::mapping::{Alignment, HUGE_PAGE, Mapping, Sharing, map_over, page_size};
use crate::pe::Locality;
use crate::sync::lock;
use crate::topology::capacity::available_memory;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex, OnceLock};

/// The logarithms of the shortest piece, and of a PE's part.
const SHORTEST: u32 = 21;
const LONGEST: u32 = 41;
/// A block this long is weighed against available memory, and goes back to the system when freed.
const LARGE: usize = 8 << 20;

/// Where a byte of the pool is, in a form that is the same on the whole node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolOffset(pub usize);

impl PoolOffset {
    /// Stands for memory outside the pool.
    pub const PRIVATE: Self = Self(0);
}

/// This process's views of one PE's part.
#[derive(Default)]
struct Part {
    pieces: [OnceLock<&'static Mapping>; (LONGEST - SHORTEST + 1) as usize],
    /// How many of a peer's holes this process's registration caches have been told of.
    known_holes: AtomicU64,
}

impl Part {
    fn mapped_pieces(&self) -> impl Iterator<Item = &'static Mapping> {
        self.pieces.iter().filter_map(OnceLock::get).copied()
    }

    /// Makes registration caches forget the pages at these offsets, in every piece that shows them.
    fn invalidate(&self, offsets: Range<usize>) {
        let start = offsets.start / page_size() * page_size();
        for piece in self.mapped_pieces().map(Mapping::bytes).filter(|piece| start < piece.len()) {
            let pages = piece.part(start, offsets.end.min(piece.len()) - start);
            // SAFETY: on a shared mapping this drops page-table entries, and changes no contents. It fails
            // on locked pages, but the hooks have seen the call by then.
            unsafe { libc::madvise(pages.start().cast(), pages.len(), libc::MADV_DONTNEED) };
        }
    }
}

/// One PE's view of the pool.
pub struct Pool {
    file: Arc<SharedFile>,
    /// Where it starts in the file, and where this PE's part starts in it.
    start: usize,
    own: usize,
    /// The logarithm of a part's length.
    bits: u32,
    allocator: Mutex<Allocator>,
    parts: Box<[OnceLock<Box<Part>>]>,
    /// The length and the place of the piece at each address.
    mapped: Mutex<BTreeMap<usize, (usize, PoolOffset)>>,
    /// Whether this is a forked child, whose pieces are private and whose holes would be the parent's.
    is_unshared: AtomicBool,
}

impl Pool {
    /// Takes what is left of the file, whose other sections have all been mapped.
    pub fn new(file: Arc<SharedFile>, locality: Locality) -> Result<Self> {
        let pes = locality.node().size();
        let share = file.room().saturating_sub(HUGE_PAGE) / pes;
        let too_small = Error::NoAddressSpace { what: "the windows", bytes: 1 << SHORTEST, pes };
        let bits =
            share.checked_ilog2().filter(|&bits| bits >= SHORTEST).ok_or(too_small)?.min(LONGEST);
        let mut allocator = Allocator::new(1 << bits);
        // No block may be at `PoolOffset::PRIVATE`, and the first word counts the holes.
        allocator.take(0..page_size());
        Ok(Self {
            start: file.end().next_multiple_of(HUGE_PAGE),
            file,
            own: locality.index() << bits,
            bits,
            allocator: allocator.into(),
            parts: (0..pes).map(|_| OnceLock::new()).collect(),
            mapped: Mutex::default(),
            is_unshared: false.into(),
        })
    }

    /// Sets `len` bytes aside, with no memory behind them yet. `align` is a power of two.
    pub fn reserve(&self, len: usize, align: usize) -> Result<PoolOffset> {
        let mut allocator = lock(&self.allocator);
        let fits = align <= HUGE_PAGE && (len < LARGE || len <= available_memory());
        let block =
            allocator.find(len.max(1), align).filter(|_| fits).ok_or(Error::PoolExhausted(len))?;
        allocator.take(block.clone());
        Ok(PoolOffset(self.own + block.start))
    }

    /// Backs reserved bytes with memory near this PE, so that touching them cannot fail later.
    ///
    /// A large block gets its pages as they are touched instead. MPI programs count on that: some make
    /// hundreds of windows of which they use a small part.
    pub fn commit(&self, PoolOffset(place): PoolOffset, len: usize) -> Result<()> {
        let end = self.start + place + len;
        // Its last byte makes the file long enough.
        self.file
            .commit(end - if len < LARGE { len } else { 1 }..end)
            .map_err(|_| Error::PoolExhausted(len))
    }

    /// Reserves, commits and maps a block. Its bytes may hold anything.
    pub fn allocate(
        &self,
        len: usize,
        align: usize,
    ) -> Result<(PoolOffset, Bytes<'static, Write>)> {
        let place = self.reserve(len, align)?;
        let bytes = self.commit(place, len).and_then(|()| self.view(place, len));
        let bytes = bytes.inspect_err(|_| _ = self.free(place))?;
        let end = place.0 - self.own + len;
        self.piece(place, end)?.dump(0..end.next_multiple_of(page_size()));
        Ok((place, bytes))
    }

    /// Frees this PE's block at `place`, and returns whether there was one.
    pub fn free(&self, PoolOffset(place): PoolOffset) -> bool {
        let mut allocator = lock(&self.allocator);
        let block = allocator.block(place.wrapping_sub(self.own)).filter(|block| block.start > 0);
        let Some(block) = block else { return false };
        if block.len() >= LARGE && !self.is_unshared.load(Relaxed) {
            self.punch_hole(block.clone());
        }
        allocator.give_back(block);
        true
    }

    /// Gives the memory at these offsets of this PE's part back to the system.
    fn punch_hole(&self, offsets: Range<usize>) {
        // The count must lie within the file, and peers must not miss a hole.
        let own = PoolOffset(self.own);
        let Ok(holes) = self.commit(own, size_of::<u64>()).and_then(|()| self.holes(own)) else {
            return;
        };
        let base = self.start + self.own;
        let _ = self.file.release(base + offsets.start..base + offsets.end);
        self.part(own).invalidate(offsets);
        holes.fetch_add(1, Release); // Pairs with the load in `invalidate_holes`.
    }

    /// The number of holes that have been punched in the part that `place` is in.
    fn holes(&self, PoolOffset(place): PoolOffset) -> Result<&'static AtomicU64> {
        Ok(&self.view(PoolOffset(place >> self.bits << self.bits), size_of::<u64>())?.words()[0])
    }

    /// Readies an address of a peer's block for the program, which may pass it to a library that registers
    /// memory. Peers share only the number of their holes, so a new one invalidates the peer's whole part.
    pub fn invalidate_holes(&self, place: PoolOffset) -> Result<()> {
        let is_own = place.0 >> self.bits == self.own >> self.bits;
        if place == PoolOffset::PRIVATE || is_own || self.is_unshared.load(Relaxed) {
            return Ok(());
        }
        let (part, holes) = (self.part(place), self.holes(place)?.load(Acquire));
        // The store pairs with this load in other threads, which then need not call `madvise`.
        if part.known_holes.load(Acquire) < holes {
            part.invalidate(0..1 << self.bits);
            part.known_holes.fetch_max(holes, Release);
        }
        Ok(())
    }

    #[inline]
    fn part(&self, PoolOffset(place): PoolOffset) -> &Part {
        self.parts[place >> self.bits].get_or_init(Box::default)
    }

    /// The `len` bytes at a place of any PE of the node.
    #[inline]
    pub fn view(&self, place: PoolOffset, len: usize) -> Result<Bytes<'static, Write>> {
        let skip = place.0 & ((1 << self.bits) - 1);
        Ok(self.piece(place, skip + len)?.bytes().part(skip, len))
    }

    /// The mapping that holds the first `len` bytes of the part that `place` is in.
    #[inline]
    fn piece(&self, PoolOffset(place): PoolOffset, len: usize) -> Result<&'static Mapping> {
        let (index, bits) = (place >> self.bits, len.next_power_of_two().ilog2().max(SHORTEST));
        let piece = &self.part(PoolOffset(place)).pieces[(bits - SHORTEST) as usize];
        match piece.get() {
            Some(mapping) => Ok(mapping),
            None => self.map(piece, PoolOffset(index << self.bits), 1 << bits),
        }
    }

    #[cold]
    fn map(
        &self,
        piece: &OnceLock<&'static Mapping>,
        place: PoolOffset,
        len: usize,
    ) -> Result<&'static Mapping> {
        let at = Alignment { offset: 0, align: HUGE_PAGE };
        let mapping = self
            .file
            .fd()
            .and_then(|fd| Mapping::shared(fd, self.start + place.0, len, at))
            .map_err(cannot("map a window's memory"))?;
        Ok(piece.get_or_init(|| {
            lock(&self.mapped).insert(mapping.start(), (len, place));
            Box::leak(Box::new(mapping))
        }))
    }

    /// Makes this process's later stores its own. A forked child calls it, so it takes no lock.
    pub fn unshare(&self) {
        self.is_unshared.store(true, Relaxed);
        let Ok(fd) = self.file.fd() else { return };
        for (index, part) in self.parts.iter().enumerate() {
            for piece in part.get().into_iter().flat_map(|part| part.mapped_pieces()) {
                let addresses = piece.start()..piece.start() + piece.bytes().len();
                // SAFETY: the private mapping shows what the shared one did.
                let _ = unsafe {
                    map_over(addresses, fd, self.start + (index << self.bits), Sharing::Private)
                };
            }
        }
    }

    /// The place of `len` bytes at an address of this process.
    pub fn locate(&self, address: usize, len: usize) -> PoolOffset {
        let mapped = lock(&self.mapped);
        match mapped.range(..=address).next_back() {
            Some((start, &(room, PoolOffset(place))))
                if (address - start).saturating_add(len.max(1)) <= room =>
            {
                PoolOffset(place + (address - start))
            }
            _ => PoolOffset::PRIVATE,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_block_takes_memory_only_where_it_is_touched() {
        let pool = Pool::new(SharedFile::create().unwrap().into(), Locality::alone()).unwrap();
        let taken =
            || nix::sys::stat::fstat(pool.file.fd().unwrap()).unwrap().st_blocks as usize * 512;
        let (place, block) = pool.allocate(8 * LARGE, 64).unwrap();
        block.part(0, LARGE).zero();
        assert!((LARGE..2 * LARGE).contains(&taken()));
        assert!(pool.free(place) && !pool.free(place) && taken() < LARGE);
    }
}
