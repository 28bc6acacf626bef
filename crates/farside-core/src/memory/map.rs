//! The table behind the fast path: one range check turns a symmetric address into a peer's.
//!
//! Each PE has its own length in the table, which is 0 if the PE is not on this node or the library
//! is not initialized. So the range check also catches those cases, and sends the call to the slow
//! path. The lookup takes three loads. In a loop of stores, each further load was measured to add a
//! third of a store's time. The slow path, which every other kind of address takes, is ten times slower.
//!
//! Only the first 4096 PEs have rows at fixed addresses. A node's higher PEs have theirs in an array that is mapped at
//! init, and a lookup there takes three more loads. That is a second function, which callers try out of line, because
//! merging the two costs a job on one node a saved register and a second cache line of code.

use super::symmetric::SymmetricRegion;
use crate::kernel::bytes::{Access, Bytes};
use crate::limits::MAX_PES;
use crate::os::mapping::Mapping;
use crate::pe::{Locality, Pe, PeSet};
use std::ops::Range;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::*};

/// How many PEs have rows in the table itself. Those include all PEs of a job on one node.
const ROWS: usize = 4096;
const _: () = assert!(MAX_PES <= ROWS);

/// The regions in the table.
#[derive(Clone, Copy)]
pub enum MapRegion {
    /// The symmetric heap.
    Heap,
    /// The static data.
    Statics,
}

/// The table. Programs built with `oshcc --inline` read it directly, so its layout can never
/// change. Those that were built with the first layout have an `AddressMap<0>`, which finds no high PE.
#[repr(C)]
pub struct AddressMap<const HIGH: usize = 1> {
    parts: [Row; ROWS],
    /// Where each region starts on this PE.
    starts: [AtomicUsize; 2],
    /// The job's size if all PEs are on this node. Otherwise 0, which means that inlined code must
    /// call the library for fences too, and not only for addresses that the table does not hold.
    pes: AtomicUsize,
    /// How many rows may have been set. Programs do not read this field.
    rows: AtomicUsize,
    high: [HighRows; HIGH],
}

const _: () = assert!(size_of::<AddressMap<0>>() == 131_104 && size_of::<AddressMap>() == 131_128);

type Row = [PeerPart; 2];

/// The rows of the PEs `first..first + count`, which cover the node's PEs that are past the table itself.
#[repr(C)]
struct HighRows {
    first: AtomicUsize,
    /// 0 while the map is to find nothing.
    count: AtomicUsize,
    /// Null until the rows have been mapped. They are never unmapped.
    rows: AtomicPtr<Row>,
}

impl HighRows {
    /// Maps the rows if that is still to do, and makes them visible. If there is no room for them, the high PEs take
    /// the slow path.
    fn open(&self, node: &PeSet) {
        let pes = node.pe(0).0.max(ROWS)..node.pe(node.size() - 1).0 + 1;
        if self.rows.load(Relaxed).is_null() {
            let map = || Mapping::private(pes.len() * size_of::<Row>()).ok();
            let Some(mapping) = (!pes.is_empty()).then(map).flatten() else { return };
            let rows = std::ptr::with_exposed_provenance_mut(Box::leak(Box::new(mapping)).start());
            // A node whose PEs were dealt out in turn uses few of the rows, and huge pages would give memory to all.
            // SAFETY: the advice changes no contents.
            unsafe { libc::madvise(rows, pes.len() * size_of::<Row>(), libc::MADV_NOHUGEPAGE) };
            self.first.store(pes.start, Relaxed);
            self.rows.store(rows.cast(), Relaxed);
        }
        if self.count.load(Relaxed) == 0 {
            self.count.store(pes.len(), Release); // Pairs with the load in `get`.
        }
    }

    #[inline(always)]
    fn get(&self, pe: usize) -> Option<&Row> {
        let (count, index) = (self.count.load(Acquire), pe.wrapping_sub(self.first.load(Relaxed)));
        // SAFETY: a map describes one node, for which `count` rows have been mapped for ever. Zeros are a valid row.
        (index < count).then(|| unsafe { &*self.rows.load(Relaxed).add(index) })
    }
}

/// One PE's part of a region: how much of it may be reached, and where it is mapped.
#[repr(C)]
struct PeerPart {
    len: AtomicUsize,
    start: AtomicUsize,
}

impl<const HIGH: usize> AddressMap<HIGH> {
    /// A map that finds nothing.
    pub const fn empty() -> Self {
        const fn zero() -> AtomicUsize {
            AtomicUsize::new(0)
        }
        let parts = [const { [const { PeerPart { len: zero(), start: zero() } }; 2] }; ROWS];
        let high = [const {
            HighRows { first: zero(), count: zero(), rows: AtomicPtr::new(std::ptr::null_mut()) }
        }; HIGH];
        Self { starts: [zero(), zero()], pes: zero(), rows: zero(), parts, high }
    }

    /// Enters these addresses of a region in the table. While other threads may be reading the
    /// table, the addresses may only grow at the end.
    pub(super) fn set(&self, column: MapRegion, region: &SymmetricRegion, addresses: Range<usize>) {
        let node = region.locality().node();
        self.high.iter().for_each(|high| high.open(&node));
        let row = |Pe(pe)| self.parts.get(pe).or_else(|| self.high.first()?.get(pe));
        let part = |index| Some(&row(node.pe(index))?[column as usize]);
        // An empty region is entered too, so that growing it changes nothing but lengths.
        let is_known =
            |first: &PeerPart| first.len.load(Relaxed) == addresses.len() && !addresses.is_empty();
        if part(0).is_none_or(is_known) {
            return;
        }
        self.starts[column as usize].store(addresses.start, Relaxed);
        for (index, part) in (0..node.size()).map_while(part).enumerate() {
            part.start.store(region.first(addresses.start) + index * region.stride(), Relaxed);
            part.len.store(addresses.len(), Relaxed);
        }
    }

    pub(super) fn activate(&self, locality: Locality) {
        self.rows.store(locality.world().size().min(ROWS), Relaxed);
        self.pes
            .store(if locality.is_single_node() { locality.world().size() } else { 0 }, Relaxed);
    }

    /// Makes the map find nothing.
    pub fn clear(&self) {
        self.pes.store(0, Relaxed);
        let rows = &self.parts[..self.rows.swap(0, Relaxed)];
        // Storing to the rows of other nodes' PEs would give them memory.
        let used = rows.as_flattened().iter().filter(|part| part.len.load(Relaxed) != 0);
        used.for_each(|part| part.len.store(0, Relaxed));
        self.high.iter().for_each(|high| high.count.store(0, Relaxed));
    }

    /// Whether the library is initialized, and all PEs are on this node.
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.pes.load(Relaxed) != 0
    }

    /// `pe`'s copy of the `len` bytes at `address`. `None` unless the table itself holds those bytes in
    /// `column`, and `address` is a multiple of `align`.
    ///
    /// # Safety
    /// The `Memory` that filled in this map lives for `'a`. `align` is a power of two, and is at
    /// most 16 if it equals `len`, or else at most a page.
    #[inline(always)]
    pub unsafe fn find<'a, A: Access>(
        &self,
        column: MapRegion,
        address: usize,
        len: usize,
        align: usize,
        pe: usize,
    ) -> Option<Bytes<'a, A>> {
        // SAFETY: the caller's promise.
        unsafe { self.find_in_row(self.parts.get(pe)?, column, address, len, align) }
    }

    /// Like [`Self::find`], for a PE that is past the table itself.
    ///
    /// # Safety
    /// The same.
    #[inline(always)]
    pub unsafe fn find_high<'a, A: Access>(
        &self,
        column: MapRegion,
        address: usize,
        len: usize,
        align: usize,
        pe: usize,
    ) -> Option<Bytes<'a, A>> {
        // SAFETY: the caller's promise.
        unsafe { self.find_in_row(self.high.first()?.get(pe)?, column, address, len, align) }
    }

    /// # Safety
    /// As for [`Self::find`], and `row` is one of this map's.
    #[inline(always)]
    unsafe fn find_in_row<'a, A: Access>(
        &self,
        row: &Row,
        column: MapRegion,
        address: usize,
        len: usize,
        align: usize,
    ) -> Option<Bytes<'a, A>> {
        let part = &row[column as usize];
        let offset = address.wrapping_sub(self.starts[column as usize].load(Relaxed));
        let limit = part.len.load(Relaxed);
        // Limits are multiples of 16, so an aligned word that starts inside is inside.
        if offset >= limit
            || !address.is_multiple_of(align)
            || (len != align && len > limit - offset)
        {
            return None;
        }
        let peer_address = part.start.load(Relaxed) + offset;
        // SAFETY: the bytes are inside a PE's part of a region, which is mapped and writable. Parts
        // start on page boundaries, so the peer's copy is aligned like `address`.
        unsafe {
            std::hint::assert_unchecked(peer_address.is_multiple_of(align));
            Some(Bytes::new(std::ptr::with_exposed_provenance(peer_address), len))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::bytes::Write;
    use crate::limits::MAX_JOB;
    use crate::memory::Memory;
    use crate::os::file::SharedFile;
    use crate::pe::Node;

    #[test]
    fn the_map_finds_the_nodes_pes_whatever_their_numbers_and_no_others() {
        for [first, block, period] in
            [[0, 6, 0], [4093, 6, 0], [MAX_JOB as u32 - 6, 6, 0], [7, 1, 200_000], [4095, 4, 9000]]
        {
            let node = Node::dealt(first, block, period, 6).unwrap();
            let (file, locality) = (SharedFile::create(), Locality::on(node.pe(1), node, MAX_JOB));
            let heap = SymmetricRegion::map(&file.unwrap().into(), locality, 1 << 20, 1).unwrap();
            let (memory, map) = (Memory::new(heap, None, None), AddressMap::<1>::empty());
            let address = memory.heap().start() + 4096;
            // SAFETY: `memory` outlives the results.
            let find = |pe| unsafe {
                let low = map.find::<Write>(MapRegion::Heap, address, 8, 8, pe);
                low.xor(map.find_high(MapRegion::Heap, address, 8, 8, pe))
            };
            let found = || (0..MAX_JOB + 9).chain([usize::MAX]).filter(|&pe| find(pe).is_some());
            memory.extend_heap(4096).unwrap();
            memory.describe(&map);
            assert_eq!(found().count(), 0, "the address is past the heap's end");
            memory.extend_heap(8192).unwrap();
            for _ in 0..2 {
                memory.describe(&map);
                assert!(found().map(Pe).eq(node.pes()), "{node:?}");
                let span = memory.heap().span::<Write>(address, 8);
                assert!(node.pes().all(|pe| find(pe.0).unwrap().start() == span.on(pe).start()));
                map.clear();
                assert!(node.pes().all(|pe| find(pe.0).is_none()));
            }
        }
    }
}
