//! The strided copy kernel.

use super::bytes::{Access, Bytes, Write};
use crate::error::{Error, Result};
use std::mem::MaybeUninit;

/// Blocks of one size at a fixed stride, which may be negative. All figures are in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    count: usize,
    block: usize,
    stride: isize,
    extent: usize,
}

impl Blocks {
    /// `count` blocks of `block` elements, `stride` elements apart, of `element` bytes each.
    #[inline]
    pub fn new(count: usize, block: usize, stride: isize, element: usize) -> Result<Self> {
        let in_bytes = || {
            let block = block.checked_mul(element)?;
            if count == 0 || block == 0 {
                return Some(Self { count: 0, block: 0, stride: 0, extent: 0 });
            }
            let stride = stride.checked_mul(element as isize)?;
            let extent = stride.unsigned_abs().checked_mul(count - 1)?.checked_add(block)?;
            (extent <= isize::MAX as usize).then_some(Self { count, block, stride, extent })
        };
        match in_bytes() {
            Some(blocks) => Ok(blocks),
            None => Err(Error::StrideOverflow { count, stride }),
        }
    }

    /// The number of bytes from the lowest byte of any block to the highest, gaps included.
    #[inline]
    pub fn extent(&self) -> usize {
        self.extent
    }

    /// For each block: its offset in this extent, its offset in the extent of `other`, and its
    /// length. If neither side has gaps, all the blocks come as one.
    pub fn paired_with(self, other: Self) -> impl Iterator<Item = (usize, usize, usize)> {
        let is_packed = [self.stride, other.stride] == [self.block as isize; 2];
        let (count, len) =
            if is_packed { (self.count.min(1), self.extent) } else { (self.count, self.block) };
        let offset =
            |blocks: Self, i: usize| blocks.lead().wrapping_add_signed(i as isize * blocks.stride);
        (0..count).map(move |i| (offset(self, i), offset(other, i), len))
    }

    /// The offset of the first block in the extent. It is 0 unless the stride is negative.
    #[inline]
    pub fn lead(&self) -> usize {
        if self.stride < 0 { self.extent - self.block } else { 0 }
    }
}

/// Copies block by block. `to` and `from` each cover the extent of their blocks, and both sides
/// have the same number and size of blocks.
pub fn copy<A: Access>(
    to: Bytes<'_, Write>,
    to_blocks: Blocks,
    from: Bytes<'_, A>,
    blocks: Blocks,
) {
    assert!(to.len() == to_blocks.extent && from.len() == blocks.extent);
    assert!(to_blocks.count == blocks.count && to_blocks.block == blocks.block);
    if [to_blocks.stride, blocks.stride] == [blocks.block as isize; 2] {
        return to.copy_from(from);
    }
    let cursor = BlockCursor {
        to: to.start().wrapping_add(to_blocks.lead()),
        to_stride: to_blocks.stride,
        from: from.start().wrapping_add(blocks.lead()),
        from_stride: blocks.stride,
        count: blocks.count,
    };
    // SAFETY: every block lies within its extent, which is the range that the caller holds.
    unsafe {
        match blocks.block {
            1 => cursor.elements::<1>(),
            2 => cursor.elements::<2>(),
            4 => cursor.elements::<4>(),
            8 => cursor.elements::<8>(),
            16 => cursor.elements::<16>(),
            block => cursor.each(|to, from| super::copy::copy(to, from, block)),
        }
    }
}

struct BlockCursor {
    to: *mut u8,
    to_stride: isize,
    from: *const u8,
    from_stride: isize,
    count: usize,
}

impl BlockCursor {
    #[inline(always)]
    fn each(mut self, copy: impl Fn(*mut u8, *const u8)) {
        for _ in 0..self.count {
            copy(self.to, self.from);
            self.to = self.to.wrapping_offset(self.to_stride);
            self.from = self.from.wrapping_offset(self.from_stride);
        }
    }

    /// # Safety
    /// `N` bytes can be copied at every step.
    unsafe fn elements<const N: usize>(self) {
        // SAFETY: the caller's promise; an array of bytes needs no alignment.
        self.each(|to, from| unsafe {
            to.cast::<MaybeUninit<[u8; N]>>().write(from.cast::<MaybeUninit<[u8; N]>>().read());
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_layouts_match_an_element_loop() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..5000 {
            let element = 1 << random.usize(0..5);
            let (count, block) = (random.usize(0..20), random.usize(0..4));
            let [to, from] = [(); 2].map(|()| {
                let stride = random.isize(block as isize..6) * [1, 1, -1][random.usize(0..3)];
                Blocks::new(count, block, stride, element).unwrap()
            });
            let source: Vec<u8> = (0..from.extent()).map(|_| random.u8(1..)).collect();
            let (mut got, mut expected) = (vec![0u8; to.extent()], vec![0u8; to.extent()]);
            for (i, byte) in (0..count).flat_map(|i| (0..block * element).map(move |b| (i, b))) {
                let at = |b: Blocks| b.lead().wrapping_add_signed(i as isize * b.stride) + byte;
                expected[at(to)] = source[at(from)];
            }
            copy(Bytes::of_mut(&mut got), to, Bytes::of(&source), from);
            assert_eq!(got, expected, "{to:?} from {from:?}");
        }
    }

    #[test]
    fn an_extent_that_wraps_is_refused() {
        assert!(Blocks::new(3, 1, isize::MAX / 8, 8).is_err());
        assert!(Blocks::new(usize::MAX, 1, 2, 1).is_err());
    }
}
