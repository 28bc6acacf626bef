//! The table behind the fast path: one range check turns a symmetric address into a peer's.
//!
//! Each PE has its own length in the table, which is 0 if the PE is not on this node or the library
//! is not initialized. So the range check also catches those cases, and sends the call to the slow
//! path. The lookup takes three loads. In a loop of stores, each further load was measured to add a
//! third of a store's time. The slow path, which every other kind of address takes, is ten times slower.

use super::symmetric::SymmetricRegion;
use crate::kernel::bytes::{Access, Bytes};
use crate::limits::MAX_PES;
use crate::pe::Locality;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// How many PEs the table has room for.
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
/// change.
#[repr(C)]
pub struct AddressMap {
    parts: [[PeerPart; 2]; ROWS],
    /// Where each region starts on this PE.
    starts: [AtomicUsize; 2],
    /// The job's size if all PEs are on this node. Otherwise 0, which means that inlined code must
    /// call the library for fences too, and not only for addresses that the table does not hold.
    pes: AtomicUsize,
    /// How many rows may have been set. Programs do not read this field.
    rows: AtomicUsize,
}

/// One PE's part of a region: how much of it may be reached, and where it is mapped.
#[repr(C)]
struct PeerPart {
    len: AtomicUsize,
    start: AtomicUsize,
}

impl AddressMap {
    /// A map that finds nothing.
    pub const fn empty() -> Self {
        const fn zero() -> AtomicUsize {
            AtomicUsize::new(0)
        }
        let parts = [const { [const { PeerPart { len: zero(), start: zero() } }; 2] }; ROWS];
        Self { starts: [zero(), zero()], pes: zero(), rows: zero(), parts }
    }

    /// Enters these addresses of a region in the table. While other threads may be reading the
    /// table, the addresses may only grow at the end.
    pub(super) fn set(&self, column: MapRegion, region: &SymmetricRegion, addresses: Range<usize>) {
        let (first, count) = (region.locality().node().pe(0).0, region.locality().node().size());
        let parts = self.parts[first.min(ROWS)..(first + count).min(ROWS)]
            .iter()
            .map(|row| &row[column as usize]);
        // An empty region is entered too, so that growing it changes nothing but lengths.
        let is_known =
            |last: &PeerPart| last.len.load(Relaxed) == addresses.len() && !addresses.is_empty();
        if parts.clone().next_back().is_some_and(is_known) {
            return;
        }
        self.starts[column as usize].store(addresses.start, Relaxed);
        for (pe, part) in parts.enumerate() {
            part.start.store(region.first(addresses.start) + pe * region.stride(), Relaxed);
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
        rows.as_flattened().iter().for_each(|part| part.len.store(0, Relaxed));
    }

    /// Whether the library is initialized, and all PEs are on this node.
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.pes.load(Relaxed) != 0
    }

    /// `pe`'s copy of the `len` bytes at `address`. `None` unless the table holds those bytes in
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
        let part = &self.parts.get(pe)?[column as usize];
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
