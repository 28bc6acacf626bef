//! The table behind the fast path: one range check turns a symmetric address into a peer's.
//!
//! An empty map fails every check, which sends a call to the slow path. That is how a call before
//! init is caught at no cost.

use super::region::Region;
use crate::sys::bytes::{Access, Bytes};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Programs built with `oshcc --inline` read this, so its layout is fixed for good.
#[repr(C)]
pub struct AddressMap {
    pes: AtomicUsize,
    pub(super) heap: Stretch,
    pub(super) statics: Stretch,
}

/// Addresses of one region. The twin of `address` on `pe` is `address + shift + pe * stride`.
#[repr(C)]
pub(super) struct Stretch {
    start: AtomicUsize,
    len: AtomicUsize,
    shift: AtomicUsize,
    stride: AtomicUsize,
}

impl Stretch {
    const fn empty() -> Self {
        let [start, len, shift, stride] = [const { AtomicUsize::new(0) }; 4];
        Self { start, len, shift, stride }
    }

    /// Only `len` ever changes while calls are running, and it grows.
    pub(super) fn set(&self, region: &Region, addresses: Range<usize>) {
        self.start.store(addresses.start, Relaxed);
        self.shift.store(region.first(addresses.start).wrapping_sub(addresses.start), Relaxed);
        self.stride.store(region.stride(), Relaxed);
        self.len.fetch_max(addresses.len(), Relaxed);
    }

    #[inline(always)]
    fn holds(&self, address: usize, len: usize, aligned: bool) -> bool {
        let offset = address.wrapping_sub(self.start.load(Relaxed));
        let limit = self.len.load(Relaxed);
        // A stretch ends at a multiple of 16, so an aligned word that starts inside it is inside.
        offset < limit && (aligned || len <= limit - offset)
    }

    #[inline(always)]
    fn twin(&self, address: usize, pe: usize) -> usize {
        address.wrapping_add(self.shift.load(Relaxed)).wrapping_add(pe * self.stride.load(Relaxed))
    }
}

impl AddressMap {
    /// A map that finds nothing.
    pub const fn empty() -> Self {
        Self { pes: AtomicUsize::new(0), heap: Stretch::empty(), statics: Stretch::empty() }
    }

    pub(super) fn set_pes(&self, pes: usize) {
        self.pes.store(pes, Relaxed);
    }

    /// Makes the map find nothing.
    pub fn clear(&self) {
        self.set_pes(0);
    }

    /// Whether the map finds anything.
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.pes.load(Relaxed) != 0
    }

    /// The twin on `pe` of `len` bytes at `address`, which must be a multiple of `align`.
    ///
    /// # Safety
    /// The memory that described this map lives for `'a`.
    #[inline(always)]
    pub unsafe fn find<'a, A: Access>(
        &self,
        address: usize,
        len: usize,
        align: usize,
        pe: usize,
    ) -> Option<Bytes<'a, A>> {
        if pe >= self.pes.load(Relaxed) || !address.is_multiple_of(align) {
            return None;
        }
        let aligned = align > 1 && len == align;
        let twin = if self.heap.holds(address, len, aligned) {
            self.heap.twin(address, pe)
        } else if self.statics.holds(address, len, aligned) {
            self.statics.twin(address, pe)
        } else {
            return None;
        };
        // SAFETY: the bytes are inside a stretch, whose twins are all mapped and writable. A region's
        // start and stride are whole pages, so the twin is aligned like the address.
        unsafe {
            std::hint::assert_unchecked(twin.is_multiple_of(align));
            Some(Bytes::new(std::ptr::with_exposed_provenance(twin), len))
        }
    }
}
