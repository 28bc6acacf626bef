//! Under `--check`, freed blocks are not reused for a while, so that the checker can recognise a
//! stale pointer.

use crate::memory::allocator::Allocator;
use std::collections::VecDeque;
use std::ops::Range;

const MAX_BLOCKS: usize = 256;
const MAX_BYTES: usize = 64 << 20;

/// The heap size that a checked job needs for the blocks that fit an unchecked heap of `size`.
pub fn checked_size(size: usize) -> usize {
    size.saturating_add(size.min(1 << 30) + MAX_BYTES)
}

/// The quarantined blocks, oldest first.
#[derive(Default)]
pub struct Quarantine(VecDeque<Range<usize>>);

impl Quarantine {
    pub fn holds(&self, start: usize) -> bool {
        self.0.iter().any(|block| block.start == start)
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(Range::len).sum()
    }

    /// Quarantines a block, and returns the oldest blocks to `allocator` while the quarantine is
    /// over its limits.
    pub fn admit(&mut self, block: Range<usize>, allocator: &mut Allocator) {
        self.0.push_back(block);
        while self.0.len() > MAX_BLOCKS || self.bytes() > MAX_BYTES {
            if let Some(oldest) = self.0.pop_front() {
                allocator.give_back(oldest);
            }
        }
    }

    pub fn empty(&mut self, allocator: &mut Allocator) {
        self.0.drain(..).for_each(|block| allocator.give_back(block));
    }
}
