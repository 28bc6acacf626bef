//! Shadow memory: the recent accesses to one PE's memory, indexed by address.
//!
//! Each level divides memory into granules of one size. An access is stored at the lowest level
//! whose granules are at least as long as the access, in the one or two cells that its granules
//! hash to. A full cell evicts its oldest access, so the table has a fixed size.

use bytemuck::{Pod, Zeroable};

/// The bits of [`RecordedAccess::kind`].
pub const WRITES: u8 = 1;
pub const ATOMIC: u8 = 2;
/// The access was complete when its call returned.
pub const SYNCHRONOUS: u8 = 4;
/// The access writes the local destination of a get, a fetch or a collective call. No fence orders
/// such a write.
pub const LOCAL_DEST: u8 = 8;

/// One access by the library.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RecordedAccess {
    /// The range of symmetric offsets. An empty range marks an unused entry.
    pub start: u64,
    pub end: u64,
    /// The logical time of the `origin` PE.
    pub time: u64,
    /// The number of fences and quiets that preceded the access on its context.
    pub epoch: u64,
    /// A PE that has seen `version` writes to the sync word `word` knows that the access is
    /// complete. 0 means that no word shows this.
    pub version: u64,
    pub word: u16,
    pub origin: u16,
    pub site: u16,
    pub context: u8,
    pub kind: u8,
}

impl RecordedAccess {
    #[inline]
    pub fn is(&self, kind: u8) -> bool {
        self.kind & kind != 0
    }

    /// Whether the access is a put, an atomic or a signal. A fence orders such accesses with each
    /// other.
    #[inline]
    pub fn obeys_fences(&self) -> bool {
        self.is(WRITES | ATOMIC) && !self.is(LOCAL_DEST)
    }

    #[inline]
    fn overlaps(&self, start: u64, end: u64) -> bool {
        self.start < end && start < self.end
    }

    /// Whether this access can replace `earlier` in the table, because whatever races with
    /// `earlier` from now on is likely to race with this access too.
    #[inline]
    fn replaces(&self, earlier: &Self) -> bool {
        let is_like = self.kind == earlier.kind && self.origin == earlier.origin;
        (self.start <= earlier.start && earlier.end <= self.end)
            && (is_like || self.kind & (WRITES | ATOMIC) == WRITES)
    }
}

const WAYS: usize = 4;
const CELLS: usize = 1 << 14;
const PAGES: usize = 1 << 12;
const PAGE_BITS: u32 = 12;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Shadow {
    /// A bit for each level that is in use.
    levels: u64,
    /// For the pages that hash to each element, a bit for each level in use whose granules are
    /// smaller than a page.
    pages: [u8; PAGES],
    cells: [[RecordedAccess; WAYS]; CELLS],
}

/// Granules are 8, 32, 128 bytes and so on.
#[inline]
fn granule_bits(level: u32) -> u32 {
    3 + 2 * level
}

/// The cell of a granule. Adjacent granules map to adjacent cells, for cache locality.
#[inline]
fn cell(level: u32, granule: u64) -> usize {
    let scatter =
        (granule / CELLS as u64 * 32 + u64::from(level)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    granule.wrapping_add(scatter >> 40) as usize % CELLS
}

#[inline]
fn page(number: u64) -> usize {
    (number ^ number >> 40) as usize % PAGES
}

impl Shadow {
    /// Finds an access that overlaps the bytes from `start` to `end`, and that `chosen` accepts.
    #[inline]
    pub fn find(
        &self,
        start: u64,
        end: u64,
        chosen: impl Fn(&RecordedAccess) -> bool,
    ) -> Option<RecordedAccess> {
        let is_match = |access: &&RecordedAccess| access.overlaps(start, end) && chosen(access);
        let within = |level, start: u64, end: u64| {
            let granules = start >> granule_bits(level)..((end - 1) >> granule_bits(level)) + 1;
            granules
                .into_iter()
                .find_map(|granule| self.cells[cell(level, granule)].iter().find(is_match))
        };
        let mut levels = self.levels;
        while levels != 0 {
            let level = levels.trailing_zeros();
            levels &= levels - 1;
            let mut pages = start >> PAGE_BITS..((end - 1) >> PAGE_BITS) + 1;
            let found = if granule_bits(level) < PAGE_BITS {
                pages.find_map(|number| {
                    let (from, to) = (number << PAGE_BITS, (number + 1) << PAGE_BITS);
                    let is_used = self.pages[page(number)] >> level & 1 != 0;
                    is_used.then(|| within(level, start.max(from), end.min(to)))?
                })
            } else {
                within(level, start, end)
            };
            if found.is_some() {
                return found.copied();
            }
        }
        None
    }

    /// Every access in the table.
    pub fn all(&self) -> impl Iterator<Item = &RecordedAccess> {
        self.cells.as_flattened().iter().filter(|access| access.end != 0)
    }

    #[inline]
    pub fn insert(&mut self, access: &RecordedAccess) {
        let bits = (access.end - access.start).next_power_of_two().ilog2();
        let level = bits.saturating_sub(granule_bits(0)).div_ceil(2);
        self.levels |= 1 << level;
        let [first, last] = [access.start, access.end - 1].map(|byte| byte >> granule_bits(level));
        for granule in first..last + 1 {
            if granule_bits(level) < PAGE_BITS {
                self.pages[page(granule << granule_bits(level) >> PAGE_BITS)] |= 1 << level;
            }
            // The newest comes first.
            let ways = &mut self.cells[cell(level, granule)];
            let evicted = ways.iter().position(|old| old.end == 0 || access.replaces(old));
            ways.copy_within(..evicted.unwrap_or(WAYS - 1), 1);
            ways[0] = *access;
        }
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
            let (start, bits) = (random.u64(..1 << 16), random.u32(0..17));
            (start, start + random.u64(1..=1 << bits))
        };
        for time in 1..3000 {
            let (start, end) = range();
            let (from, to) = range();
            shadow.insert(&RecordedAccess { start, end, time, ..RecordedAccess::zeroed() });
            let found = shadow.find(from, to, |access| access.time == time);
            assert_eq!(
                found.is_some(),
                start < to && from < end,
                "{start}..{end} and {from}..{to}"
            );
            assert!(shadow.find(end - 1, end, |access| access.time == time).is_some());
        }
    }
}
