//! The pool: shared memory that each PE allocates by itself, and that its node's PEs can map.
//!
//! The pool is the last section of the node's file, and has one part for each PE. A process maps a
//! part only as far as it needs to, with a series of mappings that all start at the part's first
//! byte and double in length. These *pieces* are never unmapped, so an address in the pool stays
//! valid until the process ends.
//!
//! Freeing a large block punches a hole in the file, so its addresses get new pages later. A
//! registration cache, such as UCX's or Open MPI's, would go on using the old pages: its hooks see
//! `madvise` and `munmap`, and neither `fallocate` nor another process. Invariant: before a process
//! gives the program an address in a part, it has called `madvise` on all its views of each hole
//! that was punched there.

use super::allocator::Allocator;
use crate::error::{Error, Result, cannot};
use crate::kernel::bytes::{Bytes, Write};
use crate::os::file::SharedFile;
use crate::os::mapping::{Alignment, Mapping, Sharing, map_over, page_size};
use crate::pe::Locality;
use crate::sync::lock;
use crate::topology::capacity::available_memory;
use crate::topology::numa::place_near_caller;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex, OnceLock};

/// The base-2 logarithm of the shortest piece's length.
const MIN_BITS: u32 = 21;
/// The greatest alignment of a block.
pub const MAX_POOL_ALIGN: usize = 1 << MIN_BITS;
/// The base-2 logarithm of the greatest length of a PE's part.
const MAX_BITS: u32 = 41;
/// A block of at least this length must fit in the available memory, and its memory returns to the
/// system when it is freed.
const LARGE_BLOCK: usize = 8 << 20;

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
    pieces: [OnceLock<&'static Mapping>; (MAX_BITS - MIN_BITS + 1) as usize],
    /// How many of the part's holes this process has reported to its registration caches.
    known_holes: AtomicU64,
}

impl Part {
    fn mapped_pieces(&self) -> impl Iterator<Item = &'static Mapping> {
        self.pieces.iter().filter_map(OnceLock::get).copied()
    }

    /// Makes registration caches forget the pages at these offsets, in every piece that maps them.
    fn invalidate(&self, offsets: Range<usize>) {
        let start = offsets.start / page_size() * page_size();
        for piece in self.mapped_pieces().map(Mapping::bytes).filter(|piece| start < piece.len()) {
            let pages = piece.part(start, offsets.end.min(piece.len()) - start);
            // SAFETY: on a shared mapping this drops page-table entries, and changes no contents.
            // It fails on locked pages, but the hooks have seen the call by then.
            unsafe { libc::madvise(pages.start().cast(), pages.len(), libc::MADV_DONTNEED) };
        }
    }
}

/// One PE's view of the pool.
pub struct Pool {
    file: Arc<SharedFile>,
    /// Where the pool starts in the file.
    start: usize,
    /// Where this PE's part starts in the pool.
    own: usize,
    /// The base-2 logarithm of a part's length.
    bits: u32,
    allocator: Mutex<Allocator>,
    parts: Box<[OnceLock<Box<Part>>]>,
    /// The length and the pool offset of each piece, by its address.
    mapped: Mutex<BTreeMap<usize, (usize, PoolOffset)>>,
    /// Whether this is a forked child. A child's pieces are private, and it must not punch holes in
    /// the file, which its parent still uses.
    is_unshared: AtomicBool,
}

impl Pool {
    /// Makes a pool of the rest of the file. All other sections must have been mapped already.
    pub fn new(file: Arc<SharedFile>, locality: Locality) -> Result<Self> {
        let pes = locality.node().size();
        let share = file.room().saturating_sub(MAX_POOL_ALIGN) / pes;
        let too_small = Error::NoAddressSpace { what: "the windows", bytes: 1 << MIN_BITS, pes };
        let bits =
            share.checked_ilog2().filter(|&bits| bits >= MIN_BITS).ok_or(too_small)?.min(MAX_BITS);
        let mut allocator = Allocator::new(1 << bits);
        // Reserve the first page: no block may be at `PoolOffset::PRIVATE`, and the part's first
        // word counts its holes.
        allocator.take(0..page_size());
        Ok(Self {
            start: file.end().next_multiple_of(MAX_POOL_ALIGN),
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
        let fits = align <= MAX_POOL_ALIGN && (len < LARGE_BLOCK || len <= available_memory());
        let block =
            allocator.find(len.max(1), align).filter(|_| fits).ok_or(Error::PoolExhausted(len))?;
        allocator.take(block.clone());
        Ok(PoolOffset(self.own + block.start))
    }

    /// Backs reserved bytes with memory in this PE's NUMA domain, so that touching them cannot fail
    /// later.
    ///
    /// A large block gets its pages as they are touched instead, also in this PE's domain. MPI
    /// programs rely on that: some make hundreds of windows and use only a small part of each.
    pub fn commit(&self, PoolOffset(offset): PoolOffset, len: usize) -> Result<()> {
        let end = self.start + offset + len;
        // A rank's piece of a shared window lies in another PE's part, which may have its policy.
        if len >= LARGE_BLOCK || offset >> self.bits != self.own >> self.bits {
            self.place(end - len..end);
        }
        // For a large block, committing the last byte makes the file long enough.
        self.file
            .commit(end - if len < LARGE_BLOCK { len } else { 1 }..end)
            .map_err(|_| Error::PoolExhausted(len))
    }

    /// Makes the whole pages of this range of the file come from this PE's NUMA domain, whoever touches
    /// them first. The policy stays with the file, so a passing mapping sets it, and no piece is split.
    fn place(&self, range: Range<usize>) {
        let start = range.start.next_multiple_of(page_size());
        let len = range.end.saturating_sub(start) / page_size() * page_size();
        if let Ok(pages) =
            self.file.fd().and_then(|fd| Mapping::shared(fd, start, len, Alignment::ANY))
        {
            place_near_caller(pages.start()..pages.start() + len);
        }
    }

    /// Reserves, commits and maps a block. Its bytes may hold anything.
    pub fn allocate(
        &self,
        len: usize,
        align: usize,
    ) -> Result<(PoolOffset, Bytes<'static, Write>)> {
        let offset = self.reserve(len, align)?;
        let bytes = self.commit(offset, len).and_then(|()| self.view(offset, len));
        let bytes = bytes.inspect_err(|_| _ = self.free(offset))?;
        let end = offset.0 - self.own + len;
        self.piece(offset, end)?.dump(0..end.next_multiple_of(page_size()));
        Ok((offset, bytes))
    }

    /// Frees this PE's block at `offset`, and returns whether there was one.
    pub fn free(&self, PoolOffset(offset): PoolOffset) -> bool {
        let mut allocator = lock(&self.allocator);
        let block = allocator.block(offset.wrapping_sub(self.own)).filter(|block| block.start > 0);
        let Some(block) = block else { return false };
        if block.len() >= LARGE_BLOCK && !self.is_unshared.load(Relaxed) {
            self.punch_hole(block.clone());
        }
        allocator.give_back(block);
        true
    }

    /// Gives the memory at these offsets of this PE's part back to the system.
    fn punch_hole(&self, offsets: Range<usize>) {
        // Peers must not miss a hole, so none is punched unless the word that counts them can be
        // committed and mapped.
        let own = PoolOffset(self.own);
        let Ok(holes) = self.commit(own, size_of::<u64>()).and_then(|()| self.holes(own)) else {
            return;
        };
        let base = self.start + self.own;
        let _ = self.file.release(base + offsets.start..base + offsets.end);
        // The block may have been a shared window, with a policy from each rank.
        self.place(base + offsets.start..base + offsets.end);
        self.part(own).invalidate(offsets);
        holes.fetch_add(1, Release); // Pairs with the load in `invalidate_holes`.
    }

    /// The number of holes that have been punched in the part that `offset` is in.
    fn holes(&self, PoolOffset(offset): PoolOffset) -> Result<&'static AtomicU64> {
        Ok(&self.view(PoolOffset(offset >> self.bits << self.bits), size_of::<u64>())?.words()[0])
    }

    /// Must be called before the program gets the address of a peer's block, since the program may
    /// pass it to a library that registers memory. A PE publishes only the number of its holes and
    /// not where they are, so a new hole invalidates that peer's whole part.
    pub fn invalidate_holes(&self, offset: PoolOffset) -> Result<()> {
        let is_own = offset.0 >> self.bits == self.own >> self.bits;
        if offset == PoolOffset::PRIVATE || is_own || self.is_unshared.load(Relaxed) {
            return Ok(());
        }
        let part = self.part(offset);
        let holes = self.holes(offset)?.load(Acquire);
        // The store pairs with this load in other threads, which then need not call `madvise`.
        if part.known_holes.load(Acquire) < holes {
            part.invalidate(0..1 << self.bits);
            part.known_holes.fetch_max(holes, Release);
        }
        Ok(())
    }

    #[inline]
    fn part(&self, PoolOffset(offset): PoolOffset) -> &Part {
        self.parts[offset >> self.bits].get_or_init(Box::default)
    }

    /// The place in the part of the node's PE with this `index` that `offset` has in this PE's part.
    pub fn same_place(&self, PoolOffset(offset): PoolOffset, index: usize) -> PoolOffset {
        PoolOffset(offset - self.own + (index << self.bits))
    }

    /// The `len` bytes at an offset in the part of any PE of the node.
    #[inline]
    pub fn view(&self, offset: PoolOffset, len: usize) -> Result<Bytes<'static, Write>> {
        let skip = offset.0 & ((1 << self.bits) - 1);
        Ok(self.piece(offset, skip + len)?.bytes().part(skip, len))
    }

    /// The mapping that holds the first `len` bytes of the part that `offset` is in.
    #[inline]
    fn piece(&self, PoolOffset(offset): PoolOffset, len: usize) -> Result<&'static Mapping> {
        let index = offset >> self.bits;
        let bits = len.next_power_of_two().ilog2().max(MIN_BITS);
        let piece = &self.part(PoolOffset(offset)).pieces[(bits - MIN_BITS) as usize];
        match piece.get() {
            Some(mapping) => Ok(mapping),
            None => self.map(piece, PoolOffset(index << self.bits), 1 << bits),
        }
    }

    #[cold]
    fn map(
        &self,
        piece: &OnceLock<&'static Mapping>,
        offset: PoolOffset,
        len: usize,
    ) -> Result<&'static Mapping> {
        let at = Alignment { offset: 0, align: MAX_POOL_ALIGN };
        let mapping = self
            .file
            .fd()
            .and_then(|fd| Mapping::shared(fd, self.start + offset.0, len, at))
            .map_err(cannot("map a window's memory"))?;
        Ok(piece.get_or_init(|| {
            lock(&self.mapped).insert(mapping.start(), (len, offset));
            Box::leak(Box::new(mapping))
        }))
    }

    /// Makes this process's later stores to the pool private. A forked child calls this, so it must
    /// take no lock.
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

    /// The pool offset of the `len` bytes at an address of this process, or [`PoolOffset::PRIVATE`]
    /// if they are not in the pool.
    pub fn locate(&self, address: usize, len: usize) -> PoolOffset {
        let mapped = lock(&self.mapped);
        match mapped.range(..=address).next_back() {
            Some((start, &(room, PoolOffset(offset))))
                if (address - start).saturating_add(len.max(1)) <= room =>
            {
                PoolOffset(offset + (address - start))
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
        let (offset, block) = pool.allocate(8 * LARGE_BLOCK, 64).unwrap();
        block.part(0, LARGE_BLOCK).zero();
        assert!((LARGE_BLOCK..2 * LARGE_BLOCK).contains(&taken()));
        assert!(pool.free(offset) && !pool.free(offset) && taken() < LARGE_BLOCK);
    }
}
