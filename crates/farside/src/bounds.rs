//! Checking the program's ranks, indices and lengths.

use farside_core::api::{Pe, PeSet};
use std::ops::{Bound, Range, RangeBounds};

/// The PE that has `rank` among `members`. Panics if the program gave a rank that is out of range.
#[inline(always)]
#[track_caller]
pub fn member(members: &PeSet, rank: usize) -> Pe {
    #[cold]
    #[inline(never)]
    #[track_caller]
    fn no_such_pe(rank: usize, size: usize) -> ! {
        panic!("PE {rank} is out of range; the PEs here are numbered 0 to {}", size - 1)
    }
    match members.get(rank) {
        Some(pe) => pe,
        None => no_such_pe(rank, members.size()),
    }
}

/// Panics unless the `count` elements starting at `offset` fit in an array of `len` elements.
#[inline(always)]
#[track_caller]
pub fn check_range(offset: usize, count: usize, len: usize) {
    #[cold]
    #[inline(never)]
    #[track_caller]
    fn out_of_range(offset: usize, count: usize, len: usize) -> ! {
        match count {
            1 => panic!("index {offset} is out of range for {len} elements"),
            _ => panic!("{count} elements from index {offset} are out of range for {len}"),
        }
    }
    if count > len || offset > len - count {
        out_of_range(offset, count, len);
    }
}

/// Converts `indices` to a range. Panics unless the range fits in an array of `len` elements.
#[inline]
#[track_caller]
pub fn range(indices: impl RangeBounds<usize>, len: usize) -> Range<usize> {
    let start = match indices.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match indices.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len.max(start),
    };
    assert!(start <= end, "the range starts at {start}, but ends at {end}");
    check_range(start, end - start, len);
    start..end
}

/// Panics unless `len`, the length of a `dest` argument, equals `needed`.
#[inline(always)]
#[track_caller]
pub fn check_dest(len: usize, needed: usize) {
    assert!(len == needed, "dest has {len} elements, but must have {needed}");
}
