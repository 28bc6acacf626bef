//! The table behind the fast path: one range check turns a symmetric address into a peer's.
//!
//! Each PE has its own limit in the table, which is 0 if the PE is not on this node or the library is not
//! initialized. So the same check catches those, and sends the call to the slow path. The lookup is
//! three loads; in a loop of stores, each further one was measured to cost a third of the store.

use super::symmetric::SymmetricRegion;
use crate::kernel::bytes::{Access, Bytes};
use crate::limits::MAX_PES;
use crate::pe::Locality;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The PEs that the table has room for.
const ROWS: usize = 4096;
const _: () = assert!(MAX_PES <= ROWS);

/// The regions in the table.
#[derive(Clone, Copy)]
pub enum Column {
    /// The symmetric heap.
    Heap,
    /// The static data.
    Statics,
}

/// Programs built with `oshcc --inline` read this, so its layout is fixed for good.
#[repr(C)]
pub struct AddressMap {
    twins: [[Twin; 2]; ROWS],
    /// Where each region starts on this PE.
    starts: [AtomicUsize; 2],
    /// 0 means that the library must see every call that does not find its twin here, fences too.
    pes: AtomicUsize,
    /// The rows that may have been set. Programs do not read it.
    rows: AtomicUsize,
}

/// One PE's part of a region: how much of it may be reached, and where it is mapped.
#[repr(C)]
struct Twin {
    len: AtomicUsize,
    start: AtomicUsize,
}

impl AddressMap {
    /// A map that finds nothing.
    pub const fn empty() -> Self {
        const fn zero() -> AtomicUsize {
            AtomicUsize::new(0)
        }
        let twins = [const { [const { Twin { len: zero(), start: zero() } }; 2] }; ROWS];
        Self { starts: [zero(), zero()], pes: zero(), rows: zero(), twins }
    }

    /// Enters these addresses of a region. While calls are running, they may only grow at the end.
    pub(super) fn set(&self, column: Column, region: &SymmetricRegion, addresses: Range<usize>) {
        let (first, count) = (region.locality().node().pe(0).0, region.locality().node().size());
        let twins = self.twins[first.min(ROWS)..(first + count).min(ROWS)]
            .iter()
            .map(|row| &row[column as usize]);
        // An empty region is entered too, so that growing it changes nothing but lengths.
        let is_known =
            |last: &Twin| last.len.load(Relaxed) == addresses.len() && !addresses.is_empty();
        if twins.clone().next_back().is_some_and(is_known) {
            return;
        }
        self.starts[column as usize].store(addresses.start, Relaxed);
        for (pe, twin) in twins.enumerate() {
            twin.start.store(region.first(addresses.start) + pe * region.stride(), Relaxed);
            twin.len.store(addresses.len(), Relaxed);
        }
    }

    pub(super) fn activate(&self, locality: Locality) {
        self.rows.store(locality.world().size().min(ROWS), Relaxed);
        self.pes.store(if locality.is_whole() { locality.world().size() } else { 0 }, Relaxed);
    }

    /// Makes the map find nothing.
    pub fn clear(&self) {
        self.pes.store(0, Relaxed);
        let rows = &self.twins[..self.rows.swap(0, Relaxed)];
        rows.as_flattened().iter().for_each(|twin| twin.len.store(0, Relaxed));
    }

    /// Whether the library is initialized, and all PEs are on this node.
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.pes.load(Relaxed) != 0
    }

    /// The twin on `pe` of `len` bytes at `address`, which must be in `column` and be a multiple of `align`.
    ///
    /// # Safety
    /// The memory that described this map lives for `'a`. `align` is a power of two, and is at most
    /// 16 if it equals `len`, or else at most a page.
    #[inline(always)]
    pub unsafe fn find<'a, A: Access>(
        &self,
        column: Column,
        address: usize,
        len: usize,
        align: usize,
        pe: usize,
    ) -> Option<Bytes<'a, A>> {
        let twin = &self.twins.get(pe)?[column as usize];
        let offset = address.wrapping_sub(self.starts[column as usize].load(Relaxed));
        let limit = twin.len.load(Relaxed);
        // Limits are multiples of 16, so an aligned word that starts inside is inside.
        if offset >= limit
            || !address.is_multiple_of(align)
            || (len != align && len > limit - offset)
        {
            return None;
        }
        let twin = twin.start.load(Relaxed) + offset;
        // SAFETY: the bytes are inside a PE's part of a region, which is mapped and writable. Parts
        // start on pages, so the twin is aligned like the address.
        unsafe {
            std::hint::assert_unchecked(twin.is_multiple_of(align));
            Some(Bytes::new(std::ptr::with_exposed_provenance(twin), len))
        }
    }
}
