//! Which offsets of the heap are in use.
//!
//! Every PE keeps its own allocator, in private memory where a stray put cannot corrupt it, and
//! makes the same calls. Nothing here depends on an address or on timing, so the PEs' allocators
//! stay equal.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Every block starts and ends at a multiple of this.
pub const GRANULE: usize = 16;

/// A best-fit allocator of offsets.
pub struct Allocator {
    /// The start and end of each live block.
    blocks: BTreeMap<usize, usize>,
    /// The start and end of each gap. No two gaps touch.
    gaps: BTreeMap<usize, usize>,
    /// The length and start of each gap.
    by_length: BTreeSet<(usize, usize)>,
    /// The bytes in all live blocks.
    used: usize,
}

impl Allocator {
    /// An empty heap of `capacity` bytes, a multiple of the granule.
    pub fn new(capacity: usize) -> Self {
        let (blocks, gaps, by_length) = Default::default();
        let mut allocator = Self { blocks, gaps, by_length, used: 0 };
        allocator.add_gap(0..capacity);
        allocator
    }

    /// Where a block of `size` bytes would go. `size` is not 0, and `align` is a power of two.
    pub fn find(&self, size: usize, align: usize) -> Option<Range<usize>> {
        /// A tight gap fits the block only if it happens to be well aligned. This many tight gaps
        /// are tried before a gap that is sure to fit.
        const TIGHT_TRIES: usize = 8;
        let size = size.checked_next_multiple_of(GRANULE)?;
        let sure_fit = size.saturating_add(align.saturating_sub(GRANULE));
        let tight = || self.by_length.range((size, 0)..(sure_fit, 0));
        let mut candidates =
            tight().take(TIGHT_TRIES).chain(self.by_length.range((sure_fit, 0)..)).chain(tight());
        candidates.find_map(|&(length, start)| {
            let block = start.next_multiple_of(align);
            (block - start <= length - size).then(|| block..block + size)
        })
    }

    /// The block that starts at `start`.
    pub fn block(&self, start: usize) -> Option<Range<usize>> {
        self.blocks.get(&start).map(|&end| start..end)
    }

    /// The bytes in all live blocks.
    pub fn used(&self) -> usize {
        self.used
    }

    /// Whether no block has any of these offsets.
    pub fn is_free(&self, offsets: Range<usize>) -> bool {
        self.blocks.range(..offsets.end).next_back().is_none_or(|(_, &end)| end <= offsets.start)
    }

    /// What `block` would become if it took `size` bytes without moving.
    pub fn find_in_place(&self, block: Range<usize>, size: usize) -> Option<Range<usize>> {
        let end = block.start.checked_add(size.checked_next_multiple_of(GRANULE)?)?;
        (end <= *self.gaps.get(&block.end).unwrap_or(&block.end)).then_some(block.start..end)
    }

    /// Allocates `block`, whose offsets must all be free.
    pub fn take(&mut self, block: Range<usize>) {
        let (&start, &end) = self.gaps.range(..=block.start).next_back().expect("it is free");
        self.remove_gap(start..end);
        self.add_gap(start..block.start);
        self.add_gap(block.end..end);
        self.blocks.insert(block.start, block.end);
        self.used += block.len();
    }

    /// Frees a block.
    pub fn give_back(&mut self, block: Range<usize>) {
        self.blocks.remove(&block.start);
        self.used -= block.len();
        let mut gap = block.clone();
        if let Some((&start, &end)) = self.gaps.range(..block.start).next_back()
            && end == block.start
        {
            self.remove_gap(start..end);
            gap.start = start;
        }
        if let Some(&end) = self.gaps.get(&block.end) {
            self.remove_gap(block.end..end);
            gap.end = end;
        }
        self.add_gap(gap);
    }

    fn add_gap(&mut self, gap: Range<usize>) {
        if !gap.is_empty() {
            self.gaps.insert(gap.start, gap.end);
            self.by_length.insert((gap.len(), gap.start));
        }
    }

    fn remove_gap(&mut self, gap: Range<usize>) {
        self.gaps.remove(&gap.start);
        self.by_length.remove(&(gap.len(), gap.start));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_use_never_overlaps_and_fails_only_when_nothing_fits() {
        const CAPACITY: usize = 1 << 13;
        let mut random = fastrand::Rng::with_seed(3);
        let mut allocator = Allocator::new(CAPACITY);
        let mut used = vec![false; CAPACITY];
        let mut live: Vec<Range<usize>> = Vec::new();
        for _ in 0..5000 {
            let (size, mut align) = (random.usize(1..400), 1 << random.usize(0..9));
            let is_free = |used: &[bool], start: usize| {
                used.get(start..start + size).is_some_and(|bytes| !bytes.contains(&true))
            };
            let found = if !live.is_empty() && random.bool() {
                let block = live.swap_remove(random.usize(..live.len()));
                assert_eq!(allocator.block(block.start), Some(block.clone()));
                let resized = allocator.find_in_place(block.clone(), size);
                allocator.give_back(block.clone());
                used[block.clone()].fill(false);
                assert_eq!(resized.is_some(), is_free(&used, block.start));
                align = GRANULE;
                resized
            } else {
                let found = allocator.find(size, align);
                let fits = (0..CAPACITY).step_by(align.max(GRANULE)).any(|at| is_free(&used, at));
                assert_eq!(found.is_some(), fits);
                found
            };
            if let Some(block) = found {
                assert!(block.start % align == 0 && block.len() >= size);
                assert!(!used[block.clone()].contains(&true));
                used[block.clone()].fill(true);
                allocator.take(block.clone());
                live.push(block);
            }
        }
        live.into_iter().for_each(|block| allocator.give_back(block));
        assert_eq!(allocator.find(CAPACITY, 1), Some(0..CAPACITY));
        assert_eq!(allocator.find(usize::MAX - 20, 64), None);
    }
}
