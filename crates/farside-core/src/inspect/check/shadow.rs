//! Shadow memory: the recent accesses to one PE's memory, indexed by address.
//!
//! Each level divides memory into granules of one size. An access belongs to the lowest level whose
//! granules are at least as long as the access, and is on the chain of the granule that it starts in. The accesses lie in a
//! ring, where the newest overwrites the oldest. So the table has a fixed size, and a short job touches little of it.

use super::access::RecordedAccess;
use bytemuck::{Pod, Zeroable};

/// The accesses in the ring.
const CAPACITY: u32 = 1 << 15;
/// How far a search follows a chain.
const LONGEST_CHAIN: usize = 32;
const PAGES: usize = 1 << 12;
const PAGE_BITS: u32 = 12;

/// An access, and the serial number of the next older one on its chain. Serial numbers start at 1.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    access: RecordedAccess,
    older: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Shadow {
    /// A bit for each level that is in use.
    levels: u32,
    /// The serial number of the newest entry.
    newest: u32,
    padding: [u32; 14],
    /// For the pages that hash to each element, a bit for each level in use whose granules are
    /// smaller than a page.
    pages: [u8; PAGES],
    /// The newest entry of each chain.
    chains: [u32; CAPACITY as usize],
    ring: [Entry; CAPACITY as usize],
}

/// Granules are 8, 32, 128 bytes and so on.
#[inline]
fn granule_bits(level: u32) -> u32 {
    3 + 2 * level
}

/// The chain of a granule. Adjacent granules map to adjacent chains, for cache locality.
#[inline]
fn chain(level: u32, granule: u64) -> usize {
    let scatter =
        (granule / u64::from(CAPACITY) * 32 + u64::from(level)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (granule.wrapping_add(scatter >> 40) % u64::from(CAPACITY)) as usize
}

#[inline]
fn page(byte: u64) -> usize {
    (byte >> PAGE_BITS ^ byte >> 52) as usize % PAGES
}

impl Shadow {
    /// The indices in the ring of a chain's entries, newest first.
    #[inline]
    fn walk(&self, chain: usize) -> impl Iterator<Item = usize> {
        let index = |serial: u32| (serial % CAPACITY) as usize;
        let live = |serial: u32| (serial != 0 && self.newest - serial < CAPACITY).then_some(serial);
        std::iter::successors(live(self.chains[chain]), move |&serial| {
            live(self.ring[index(serial)].older)
        })
        .take(LONGEST_CHAIN)
        .map(index)
    }

    /// Calls `visit` with the accesses that overlap the bytes from `start` to `end`. It may get one twice.
    #[inline]
    pub fn each(&self, start: u64, end: u64, mut visit: impl FnMut(&RecordedAccess)) {
        let mut visit = |access: &RecordedAccess| {
            if access.overlaps(start, end) {
                visit(access);
            }
        };
        let (mut levels, mut chains_left) = (self.levels, self.newest.min(CAPACITY) + 64);
        while levels != 0 {
            let level = levels.trailing_zeros();
            levels &= levels - 1;
            let bits = granule_bits(level);
            let mut granule = (start + 1).saturating_sub(1 << bits) >> bits;
            while granule << bits < end {
                if bits < PAGE_BITS && self.pages[page(granule << bits)] >> level & 1 == 0 {
                    granule = (granule | ((1 << (PAGE_BITS - bits)) - 1)) + 1;
                    continue;
                } else if chains_left == 0 {
                    return self.all().for_each(visit);
                }
                self.walk(chain(level, granule)).for_each(|index| visit(&self.ring[index].access));
                (granule, chains_left) = (granule + 1, chains_left - 1);
            }
        }
    }

    /// Every access in the table.
    pub fn all(&self) -> impl Iterator<Item = &RecordedAccess> {
        self.ring.iter().take(self.newest as usize + 1).map(|entry| &entry.access)
    }

    #[inline]
    pub fn insert(&mut self, access: &RecordedAccess) {
        let bits = (access.end - access.start).next_power_of_two().ilog2();
        let level = bits.saturating_sub(granule_bits(0)).div_ceil(2);
        let chain = chain(level, access.start >> granule_bits(level));
        let replaced = self.walk(chain).find(|&index| access.replaces(&self.ring[index].access));
        if self.levels >> level & 1 == 0 {
            self.levels |= 1 << level;
        }
        if granule_bits(level) < PAGE_BITS && self.pages[page(access.start)] >> level & 1 == 0 {
            self.pages[page(access.start)] |= 1 << level;
        }
        if let Some(index) = replaced {
            self.ring[index].access = *access;
            return;
        } else if self.newest == u32::MAX - CAPACITY {
            self.newest = 0;
            self.chains.fill(0);
            self.ring.fill(Entry::zeroed());
        }
        self.newest += 1;
        let older = std::mem::replace(&mut self.chains[chain], self.newest);
        self.ring[(self.newest % CAPACITY) as usize] = Entry { access: *access, older };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recent_access_is_found_exactly_when_it_overlaps() {
        let mut random = fastrand::Rng::with_seed(6);
        let mut shadow = bytemuck::zeroed_box::<Shadow>();
        let mut range = || {
            let (start, bits) = (random.u64(..1 << 22), random.u32(0..21));
            (start, start + random.u64(1..=1 << bits))
        };
        for time in 1..u64::from(CAPACITY) * 3 / 2 {
            let ((start, end), (from, to)) = (range(), range());
            let thread = time as u16;
            shadow.insert(&RecordedAccess { start, end, time, thread, ..Zeroable::zeroed() });
            let finds = |from, to| {
                let mut is_found = false;
                shadow.each(from, to, |access| is_found |= access.time == time);
                is_found
            };
            assert!(finds(end - 1, end) && finds(start, start + 1) && !finds(end, end + 8));
            assert!(time % 64 > 0 || finds(from, to) == (start < to && from < end));
        }
    }
}
