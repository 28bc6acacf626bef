//! Collective allocation from the symmetric heap.
//!
//! Invariant: every PE's allocator has seen the same calls. Each call first compares the PEs'
//! requests, and changes nothing unless the requests are equal and every PE has room for the block.

mod quarantine;
mod red_zones;
mod request;

pub(crate) use quarantine::checked_size;
pub use request::Purpose;

use crate::error::{Error, Result};
use crate::memory::Memory;
use crate::memory::allocator::{Allocator, GRANULE};
use crate::memory::backing::{Backing, CHUNK};
use crate::memory::symmetric::SymmetricRegion;
use crate::os::cancellation::Uncancellable;
use crate::os::mapping::huge_page_size;
use crate::protocol::Network;
use crate::sync::lock;
use crate::team::Team;
use crate::team::tag::{Kind, Tag};
use crate::topology::capacity::{available_memory, is_overcommit_off, memory_limit};
use quarantine::Quarantine;
use red_zones::RedZones;
use request::HeapRequest;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

/// A block that is at least this long starts on a cache line, if there is room for that.
const CACHE_LINE: usize = 64;

/// Freeing at least this many bytes returns their memory to the system. Smaller blocks keep their
/// memory, so that a loop that allocates and frees does not pay for page faults each time.
const TRIM_THRESHOLD: usize = 32 << 20;

/// Every heap is aligned to at least this, whatever the size of a page.
const LEAST_ALIGN: usize = 2 << 20;

/// How the heap is laid out. The fields are the same on every PE, and the stride on every PE of a node.
#[derive(Clone, Copy, Debug)]
pub struct HeapLayout {
    /// The bytes that each PE can allocate.
    pub capacity: usize,
    /// On every PE, its own heap starts at a multiple of this.
    pub align: usize,
}

impl HeapLayout {
    /// The layout for a heap of at least `size` bytes.
    pub fn new(size: usize) -> Self {
        let align = (size / 8).next_power_of_two().clamp(LEAST_ALIGN, 1 << 30);
        Self { capacity: size.next_multiple_of(CACHE_LINE), align }
    }

    /// What the stride is a multiple of: a huge page, unless one is larger than the heap's
    /// alignment, and so more than a quarter of the heap. Such a heap keeps small pages.
    pub fn unit(&self) -> usize {
        if huge_page_size() <= self.align { huge_page_size() } else { LEAST_ALIGN }
    }

    /// The distance between two PEs' heaps: an odd number of units. AMD's first-level cache
    /// cannot hold two lines whose addresses agree in the low 28 bits. So at a rounder stride, a
    /// flag and the peer's copy of it evict each other, and signalling the peer takes 50% longer.
    pub fn stride(&self) -> usize {
        (self.capacity.div_ceil(self.unit()) | 1) * self.unit()
    }
}

/// One PE's private record of the heap.
pub struct HeapState {
    layout: HeapLayout,
    /// How many PEs share this machine's memory.
    machine_pes: usize,
    /// Whether each block gets all its memory at once, and not as it is touched.
    commits: bool,
    allocator: Allocator,
    backing: Backing,
    quarantine: Quarantine,
    /// `None` unless the checker or a sanitizer watches some PE.
    red_zones: Option<RedZones>,
    /// The bytes that have been freed since free memory was last unpinned.
    freed: usize,
}

impl HeapState {
    /// An empty heap.
    pub fn new(
        layout: HeapLayout,
        machine_pes: usize,
        (commits, has_red_zones): (bool, bool),
        backing: Backing,
    ) -> Self {
        Self {
            layout,
            machine_pes,
            commits: commits || is_overcommit_off(),
            allocator: Allocator::new(layout.capacity),
            backing,
            quarantine: Quarantine::default(),
            red_zones: has_red_zones.then(RedZones::default),
            freed: 0,
        }
    }
}

/// The addresses of blocks that are to be freed once every PE has released them.
#[derive(Default)]
pub struct ReleasedBlocks(Mutex<BTreeSet<usize>>);

impl ReleasedBlocks {
    /// Records that this PE will not use the block at `address` again. This does not wait for other
    /// PEs.
    pub fn insert(&self, address: usize) {
        self.addresses().insert(address);
    }

    fn addresses(&self) -> MutexGuard<'_, BTreeSet<usize>> {
        lock(&self.0)
    }
}

/// The heap, locked for one collective call. Each call also acts as a quiet of every context, and
/// as a barrier.
pub struct Heap<'a> {
    pub(crate) state: MutexGuard<'a, HeapState>,
    pub(crate) released: &'a ReleasedBlocks,
    pub(crate) memory: &'a Memory,
    pub(crate) world: &'a Team,
    pub(crate) network: Option<&'a Network>,
    pub(crate) _uncancellable: Uncancellable,
}

impl Heap<'_> {
    /// Returns the address of a new block of `size` bytes.
    pub fn allocate(&mut self, size: usize, align: usize, purpose: Purpose) -> Result<usize> {
        if !align.is_power_of_two() {
            return Err(Error::BadAlignment(align));
        }
        let request = HeapRequest::allocate(purpose, size, align);
        let zeroed = purpose != Purpose::Bytes;
        let block = self.find(size.max(1), align);
        let block = self.prepare(request, size, block, zeroed)?;
        self.take(block.clone(), size);
        Ok(self.region().start() + block.start)
    }

    /// The bytes that each PE's heap can hold. The call is local.
    pub fn capacity(&self) -> usize {
        self.state.layout.capacity
    }

    /// How many of those no block has. The call is local.
    pub fn free_space(&self) -> usize {
        self.capacity() - self.state.allocator.used() + self.state.quarantine.bytes()
    }

    /// Resizes the block at `address` to `size`, which is not 0, and returns its new address. On
    /// error the block is unchanged.
    pub fn resize(&mut self, address: usize, size: usize) -> Result<usize> {
        let old = self.block(address)?;
        let request = HeapRequest::resize(old.start, size);
        let in_place =
            self.state.allocator.find_in_place(old.clone(), size.saturating_add(self.red_zone()));
        let in_place = in_place.or((size <= old.len()).then(|| old.clone()));
        let new = in_place.or_else(|| self.find(size, GRANULE));
        // A peer may use the longer block as soon as its own call returns.
        let old_zone = self.state.red_zones.as_mut().and_then(|zones| zones.remove(address));
        let new = self.prepare(request, size, new, false).inspect_err(|_| {
            if let Some((zones, zone)) = self.state.red_zones.as_mut().zip(old_zone) {
                zones.add(address, zone);
            }
        })?;
        let moved_to = self.region().start() + new.start;
        let mut unused = new.end..old.end;
        if moved_to != address {
            self.state.backing.copy(old.clone(), new.start);
            unused = old.clone();
        }
        if moved_to == address {
            self.memory.note_block(old.clone(), false);
            self.state.allocator.give_back(old);
        } else {
            self.give_back(old);
        }
        self.take(new, size);
        self.trim(unused);
        self.world.sync(Kind::Heap)?;
        Ok(moved_to)
    }

    /// Prepares the start of the heap for a device to pin: the first `len` bytes, and every block
    /// allocated so far. From now on the heap returns no page to the system. Returns how many bytes
    /// were prepared.
    pub fn pin(&mut self, len: usize) -> Result<usize> {
        let len = len
            .min(self.state.layout.capacity)
            .max(self.memory.heap_addresses().len())
            .next_multiple_of(CHUNK);
        // Pinning gives every page its memory, so a length that does not fit in memory must be
        // refused here.
        let room = available_memory() / self.state.machine_pes;
        let fits = self.state.backing.untouched(0..len) <= room;
        if self.world.extremes(Kind::Heap, fits.into())?[0] == 0 {
            let reason = "pinning the heap would take more memory than is available".into();
            return Err(Error::OutOfMemory { bytes: len, reason });
        }
        self.prepare(HeapRequest::allocate(Purpose::Bytes, len, 1), len, Some(0..len), false)?;
        self.state.backing.keep_pages();
        // CUDA refuses to copy a block that is only partly pinned. A dummy block at the end of the
        // pinned part keeps later blocks from crossing it.
        if len + GRANULE <= self.state.layout.capacity && self.state.allocator.block(len).is_none()
        {
            self.state.allocator.take(len..len + GRANULE);
        }
        Ok(len)
    }

    /// Frees the block at `address`.
    pub fn free(&mut self, address: usize) -> Result<()> {
        let block = self.block(address)?;
        self.world.quiet_all();
        HeapRequest::free(block.start).agree(self.world, u64::MAX)?;
        self.give_back(block.clone());
        self.trim(block);
        Ok(())
    }

    /// Frees the blocks that every PE has released.
    pub fn free_released(&mut self) -> Result<()> {
        const NONE: usize = usize::MAX;
        let start = self.region().start();
        let mut from = 0;
        loop {
            let next = self.released.addresses().range(start + from..).next().copied();
            let offset = next.map_or(NONE, |address| address - start);
            match self.world.extremes(Tag::new(Kind::Heap, 1), offset)? {
                [_, NONE] => return Ok(()),
                [least, greatest] if least < greatest => from = greatest,
                _ => {
                    self.free(start + offset)?;
                    self.released.addresses().remove(&(start + offset));
                }
            }
        }
    }

    /// Frees every block and its memory. No PE may still be using a block.
    pub(crate) fn clear(&mut self) {
        self.state.allocator = Allocator::new(self.state.layout.capacity);
        self.memory.note_block(0..usize::MAX, false);
        self.unpin_free_memory();
        self.state.backing.trim(0..usize::MAX, false);
        self.state.quarantine = Quarantine::default();
        self.released.addresses().clear();
        if let Some(zones) = &mut self.state.red_zones {
            zones.clear();
        }
        if let Some(objects) = self.memory.objects() {
            objects.clear();
        }
    }

    fn region(&self) -> &SymmetricRegion {
        self.memory.heap()
    }

    fn block(&self, address: usize) -> Result<Range<usize>> {
        let offset = address.wrapping_sub(self.region().start());
        if let Some(objects) = self.memory.objects().filter(|_| self.state.quarantine.holds(offset))
        {
            objects.in_block("the pointer", address, 1);
        }
        self.state.allocator.block(offset).ok_or(Error::NotAllocated(address))
    }

    /// The unused bytes after each block, which let the checker or a sanitizer tell an overrun from the next
    /// block.
    fn red_zone(&self) -> usize {
        self.state.red_zones.as_ref().map_or(0, |_| red_zones::LEN)
    }

    fn take(&mut self, block: Range<usize>, size: usize) {
        if let Some(objects) = self.memory.objects() {
            objects.allocated(self.region().start() + block.start, size.max(1), block.len());
        }
        if let Some(zones) = &mut self.state.red_zones {
            let start = self.memory.heap().start();
            zones.add(start + block.start, start + block.start + size..start + block.end);
        }
        self.memory.note_block(block.clone(), true);
        self.state.allocator.take(block);
    }

    fn give_back(&mut self, block: Range<usize>) {
        self.memory.note_block(block.clone(), false);
        let HeapState { allocator, quarantine, red_zones, .. } = &mut *self.state;
        if let Some(zones) = red_zones {
            zones.remove(self.memory.heap().start() + block.start);
        }
        match self.memory.objects() {
            Some(objects) => {
                objects.freed(self.memory.heap().start() + block.start);
                quarantine.admit(block, allocator);
            }
            None => allocator.give_back(block),
        }
    }

    /// Finds room for a block. If the block does not fit otherwise, this empties the checker's
    /// quarantine and leaves out the red zone.
    fn find(&mut self, size: usize, align: usize) -> Option<Range<usize>> {
        self.fit(size.saturating_add(self.red_zone()), align).or_else(|| {
            let HeapState { allocator, quarantine, .. } = &mut *self.state;
            quarantine.empty(allocator);
            self.fit(size, align)
        })
    }

    fn fit(&self, size: usize, align: usize) -> Option<Range<usize>> {
        let allocator = &self.state.allocator;
        let cache_aligned =
            || allocator.find(size, align.max(CACHE_LINE)).filter(|_| size >= CACHE_LINE);
        cache_aligned()
            .or_else(|| allocator.find(size, align))
            .filter(|_| align <= self.state.layout.align)
    }

    /// Gives memory back after these offsets have been freed. Every PE has completed its operations since it last
    /// used them.
    fn trim(&mut self, unused: Range<usize>) {
        // Registering is slow, so a loop that allocates and frees a small block keeps its registration.
        self.state.freed += unused.len();
        if unused.len() >= TRIM_THRESHOLD
            || self.state.freed > self.state.allocator.used().max(4 * CHUNK)
        {
            self.unpin_free_memory();
        }
        if unused.len() >= TRIM_THRESHOLD {
            let chunks = unused.start.next_multiple_of(CHUNK)..unused.end / CHUNK * CHUNK;
            let is_pinned = self.network.is_some_and(|network| network.has_registered(chunks));
            self.state.backing.trim(unused, is_pinned);
        }
    }

    /// Drops the network's registrations of the segments that hold no block, and its keys for the peers' copies.
    fn unpin_free_memory(&mut self) {
        self.state.freed = 0;
        if let Some(network) = self.network {
            // SAFETY: all PEs' allocators are equal, so each PE does this in the same call and for the same segments. No
            // PE uses free memory, and none can allocate it again before all have left this call.
            unsafe {
                network.forget_heap_segments(&|offsets| self.state.allocator.is_free(offsets))
            };
        }
    }

    /// Checks that all PEs make this request, and prepares the memory of `block` on every PE.
    /// `block` is `None` if the allocator found no room.
    fn prepare(
        &mut self,
        request: HeapRequest,
        bytes: usize,
        block: Option<Range<usize>>,
        zeroed: bool,
    ) -> Result<Range<usize>> {
        let HeapState { layout, machine_pes: pes, commits, ref mut backing, .. } = *self.state;
        self.world.quiet_all();
        let unused = block.clone().map_or(0, |block| backing.unused(block));
        let room = if commits && unused > 0 {
            // Committing more memory than is available would not fail, but would trigger the
            // out-of-memory killer.
            available_memory() / pes
        } else if !commits && unused >= TRIM_THRESHOLD {
            // As with `malloc`, only a block that could never fit is refused. Reading the limit is
            // too slow to do for a short block.
            memory_limit()
        } else {
            usize::MAX
        };
        let room = request.agree(self.world, room as u64)? as usize;
        let refusal = |reason| Err(Error::OutOfMemory { bytes, reason });
        let Some(block) = block else {
            let HeapLayout { capacity, align } = layout;
            return refusal(format!(
                "the heap holds {capacity} bytes, and aligns to {align} at most"
            ));
        };
        if unused > room {
            return refusal(if commits {
                format!(
                    "{pes} PEs share a machine, which leaves {room} bytes of available memory for each"
                )
            } else {
                format!("a PE can have {room} bytes of memory at most")
            });
        }
        if zeroed {
            backing.zero(block.clone());
        }
        // A peer may use the block as soon as its own call returns, so the heap must be extended
        // before the last barrier.
        self.memory.extend_heap(block.end.next_multiple_of(CHUNK))?;
        if zeroed || unused > 0 {
            let failed = commits && backing.commit(block.clone()).is_err();
            let [failures] = self.world.combine(Kind::Heap, [failed.into()], |[a], [b]| [a + b])?;
            if failures > 0 {
                let chunks = block.start / CHUNK * CHUNK..block.end.next_multiple_of(CHUNK);
                backing.abandon(
                    block,
                    self.network.is_some_and(|network| network.has_registered(chunks)),
                );
                return refusal(format!("the system refused the memory on {failures} of the PEs"));
            }
            backing.take(block.clone(), commits);
        }
        Ok(block)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stride_has_whole_huge_pages_only_where_they_add_little() {
        for size in (10..42).flat_map(|bits| [1 << bits, (1 << bits) + 1, 3 << bits]) {
            let stride = HeapLayout::new(size).stride();
            assert!((size..=size + (size / 2).max(2 * LEAST_ALIGN)).contains(&stride));
            assert!(size < 8 * huge_page_size() || stride.is_multiple_of(huge_page_size()));
        }
    }
}
