//! The unused bytes after each block, which AddressSanitizer and Valgrind are told to guard.

use crate::os::red_zones::set_forbidden;
use std::collections::BTreeMap;
use std::ops::Range;

/// The least length of a red zone.
pub const LEN: usize = 64;

/// The addresses of each block's red zone, by the block's address.
#[derive(Default)]
pub struct RedZones(BTreeMap<usize, Range<usize>>);

impl RedZones {
    pub fn add(&mut self, block: usize, zone: Range<usize>) {
        set_forbidden(zone.clone(), true);
        self.0.insert(block, zone);
    }

    pub fn remove(&mut self, block: usize) -> Option<Range<usize>> {
        self.0.remove(&block).inspect(|zone| set_forbidden(zone.clone(), false))
    }

    pub fn clear(&mut self) {
        std::mem::take(&mut self.0).into_values().for_each(|zone| set_forbidden(zone, false));
    }
}
