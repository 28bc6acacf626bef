//! Layouts: which bytes of a buffer take part in a transfer, and in which order.
//!
//! A layout is a tree, like an MPI datatype, so its size in memory does not grow with its repeat
//! counts. Walking the tree gives runs of equal blocks. A [`Buffer`] is a layout at an address.

use super::bytes::{Access, Bytes, Read, Write};
use super::strided::{self, Blocks};
use crate::error::Result;
use bytemuck::{Pod, Zeroable};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;

/// `count` blocks of `block` bytes each. The first is at `start`, and each other starts `stride`
/// bytes after the one before.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Run {
    pub start: isize,
    pub block: usize,
    pub count: usize,
    pub stride: isize,
}

impl Run {
    #[inline]
    pub fn whole(start: isize, len: usize) -> Self {
        Self { start, block: len, count: 1, stride: 0 }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.block * self.count
    }

    /// The smallest range that holds all the run's bytes, or `None` if the run is empty or the
    /// range overflows.
    pub fn hull(&self) -> Option<Range<isize>> {
        let block = isize::try_from(self.block).ok().filter(|&block| block > 0)?;
        repeated_hull(self.start..self.start.checked_add(block)?, self.count, self.stride)
    }

    /// The start and the length of each block.
    pub fn blocks(self) -> impl Iterator<Item = (isize, usize)> {
        (0..self.count as isize).map(move |i| (self.start + i * self.stride, self.block))
    }
}

/// The hull of `count` copies of `hull`, each `stride` bytes after the one before.
fn repeated_hull(hull: Range<isize>, count: usize, stride: isize) -> Option<Range<isize>> {
    let last = isize::try_from(count.checked_sub(1)?).ok()?.checked_mul(stride)?;
    let (start, end) = (hull.start.checked_add(last.min(0))?, hull.end.checked_add(last.max(0))?);
    end.checked_sub(start).map(|_| start..end)
}

#[derive(Clone, Debug)]
enum LayoutNode {
    Blocks { block: usize, count: usize, stride: isize },
    Repeat { count: usize, stride: isize, inner: Arc<Layout> },
    List(Arc<[Layout]>),
}

/// A sequence of byte offsets from a buffer's address. A constructor returns `None` if an offset
/// would overflow.
#[derive(Clone, Debug)]
pub struct Layout {
    node: LayoutNode,
    /// The amount that is added to the node's offsets.
    shift: isize,
    size: usize,
    hull: Range<isize>,
}

impl Layout {
    /// The first `len` bytes of a buffer. `len` must be at most `isize::MAX`.
    #[inline]
    pub fn bytes(len: usize) -> Self {
        Self {
            node: LayoutNode::Blocks { block: len, count: 1, stride: 0 },
            shift: 0,
            size: len,
            hull: 0..len as isize,
        }
    }

    /// The number of bytes that take part, not counting gaps.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The smallest range of offsets that holds all the layout's bytes.
    #[inline]
    pub fn hull(&self) -> Range<isize> {
        self.hull.clone()
    }

    /// Whether the layout is one block: no gaps, and the bytes in ascending order.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        matches!(self.node, LayoutNode::Blocks { count: 1, .. })
    }

    /// The same layout, with `by` added to every offset.
    #[inline]
    pub fn shifted(self, by: isize) -> Option<Self> {
        let hull = self.hull.start.checked_add(by)?..self.hull.end.checked_add(by)?;
        Some(Self { shift: self.shift.wrapping_add(by), hull, ..self })
    }

    /// `count` copies of this layout, each starting `stride` bytes after the one before.
    #[inline]
    pub fn repeat(&self, count: usize, stride: isize) -> Option<Self> {
        let size = self.size.checked_mul(count).filter(|&size| size <= isize::MAX as usize)?;
        if size == 0 {
            return Some(Self::bytes(0));
        } else if count == 1 {
            return Some(self.clone());
        }
        let (node, shift) = match self.node {
            LayoutNode::Blocks { block, count: 1, .. } if stride == block as isize => {
                (LayoutNode::Blocks { block: size, count: 1, stride: 0 }, self.shift)
            }
            LayoutNode::Blocks { block, count: 1, .. } => {
                (LayoutNode::Blocks { block, count, stride }, self.shift)
            }
            LayoutNode::Blocks { block, count: each, stride: step }
                if step.checked_mul(each as isize) == Some(stride) =>
            {
                (LayoutNode::Blocks { block, count: each * count, stride: step }, self.shift)
            }
            _ => (LayoutNode::Repeat { count, stride, inner: self.clone().into() }, 0),
        };
        Some(Self { node, shift, size, hull: repeated_hull(self.hull(), count, stride)? })
    }

    /// The concatenation of `parts`, or `None` if any part is `None`.
    pub fn list(parts: impl IntoIterator<Item = Option<Self>>) -> Option<Self> {
        let mut list = Vec::<Self>::new();
        let mut size = 0usize;
        for part in parts {
            let part = part?;
            size = size.checked_add(part.size).filter(|&size| size <= isize::MAX as usize)?;
            match list.last_mut() {
                _ if part.size == 0 => {}
                Some(last)
                    if last.is_contiguous()
                        && part.is_contiguous()
                        && last.hull.end == part.hull.start =>
                {
                    *last = Self::bytes(last.size + part.size).shifted(last.hull.start)?;
                }
                _ => list.push(part),
            }
        }
        if list.len() <= 1 {
            return list.pop().or(Some(Self::bytes(0)));
        }
        let hull = list.iter().map(|part| part.hull.start).min()?
            ..list.iter().map(|part| part.hull.end).max()?;
        hull.end.checked_sub(hull.start)?;
        Some(Self { node: LayoutNode::List(list.into()), shift: 0, size, hull })
    }

    /// A cursor at the layout's first byte.
    pub(crate) fn cursor(&self) -> Cursor<'_> {
        let mut cursor = Cursor { stack: Vec::new(), run: Run::zeroed(), used: 0 };
        cursor.descend(self, 0);
        cursor
    }

    /// Cuts the layout's first `len` bytes into chunks of whole elements. Calls `each` with a
    /// chunk's runs and the chunk's range among those `len` bytes. A chunk has at most `max_bytes`
    /// bytes, and exceeds `max_runs` runs only to finish an element.
    #[inline]
    pub(crate) fn chunks(
        &self,
        len: usize,
        element: usize,
        (max_bytes, max_runs): (usize, usize),
        mut each: impl FnMut(&[Run], Range<usize>) -> Result<()>,
    ) -> Result<()> {
        if self.is_contiguous() && len <= max_bytes {
            return each(&[Run::whole(self.hull.start, len)], 0..len);
        }
        let mut cursor = self.cursor();
        let mut chunk = Vec::new();
        let mut done = 0;
        while done < len {
            let mut room = (max_bytes / element * element).min(len - done);
            let mut filled = 0;
            chunk.clear();
            while filled < room {
                let run = cursor.take(room - filled);
                filled += run.size();
                chunk.push(run);
                if chunk.len() == max_runs {
                    room = room.min(filled.next_multiple_of(element));
                }
            }
            each(&chunk, done..done + filled)?;
            done += filled;
        }
        Ok(())
    }
}

/// A position in a layout. The caller must not take more bytes than the layout has.
pub struct Cursor<'a> {
    /// The nodes above the current run, each with its shift and its next child.
    stack: Vec<(&'a LayoutNode, isize, usize)>,
    /// What is left of the current run, and how much of its first block has been taken.
    run: Run,
    used: usize,
}

impl<'a> Cursor<'a> {
    fn descend(&mut self, layout: &'a Layout, base: isize) {
        let start = base.wrapping_add(layout.shift);
        match layout.node {
            LayoutNode::Blocks { block, count, stride } => {
                self.run = Run { start, block, count, stride }
            }
            _ => self.stack.push((&layout.node, start, 0)),
        }
    }

    fn peek(&mut self) -> Run {
        while self.run.count == 0 {
            let (node, base, next) = self.stack.last_mut().expect("bytes are left");
            let child = match *node {
                LayoutNode::Repeat { count, stride, inner } if *next < *count => {
                    Some((&**inner, base.wrapping_add(*next as isize * stride)))
                }
                LayoutNode::List(parts) => parts.get(*next).map(|part| (part, *base)),
                _ => None,
            };
            *next += 1;
            match child {
                Some((layout, base)) => self.descend(layout, base),
                None => _ = self.stack.pop(),
            }
        }
        match self.used {
            0 => self.run,
            used => Run::whole(self.run.start + used as isize, self.run.block - used),
        }
    }

    /// Takes the next run, of at most `max_bytes` bytes.
    pub fn take(&mut self, max_bytes: usize) -> Run {
        let run = self.peek();
        if max_bytes < run.block {
            self.used += max_bytes;
            return Run::whole(run.start, max_bytes);
        }
        let count = run.count.min(max_bytes / run.block);
        self.run.start = self.run.start.wrapping_add(self.run.stride.wrapping_mul(count as isize));
        (self.run.count, self.used) = (self.run.count - count, 0);
        Run { count, ..run }
    }

    /// Takes the next run from each cursor. The two runs have the same block size and count, and at
    /// most `max_bytes` bytes each.
    pub fn take_with(&mut self, other: &mut Cursor, max_bytes: usize) -> (Run, Run) {
        let (mine, theirs) = (self.peek(), other.peek());
        let block = mine.block.min(theirs.block).min(max_bytes);
        let fitting = |run: Run| if run.block == block { run.count } else { run.block / block };
        let count = fitting(mine).min(fitting(theirs)).min(max_bytes / block);
        let cut = |run: Run, whole: Run| Run {
            block,
            count,
            stride: if whole.block == block { run.stride } else { block as isize },
            ..run
        };
        (cut(self.take(block * count), mine), cut(other.take(block * count), theirs))
    }
}

/// Memory of this process, and the layout offset that stands for its first byte.
#[derive(Clone, Copy)]
pub struct Mapped<'a, A>(pub Bytes<'a, A>, pub isize);

impl<'a, A: Access> Mapped<'a, A> {
    #[inline]
    pub fn part(self, start: isize, len: usize) -> Bytes<'a, A> {
        self.0.part(start.wrapping_sub(self.1) as usize, len)
    }

    #[inline]
    fn blocks(self, run: Run) -> (Bytes<'a, A>, Blocks) {
        let blocks = Blocks::new(run.count, run.block, run.stride, 1).expect("it lies in a layout");
        (self.part(run.start - blocks.lead() as isize, blocks.extent()), blocks)
    }
}

#[inline]
pub fn copy_run<A: Access>(to: Mapped<Write>, to_run: Run, from: Mapped<A>, from_run: Run) {
    if to_run.count == 1 {
        return to
            .part(to_run.start, to_run.block)
            .copy_from(from.part(from_run.start, from_run.block));
    }
    let (to, to_blocks) = to.blocks(to_run);
    let (from, from_blocks) = from.blocks(from_run);
    strided::copy(to, to_blocks, from, from_blocks);
}

/// Copies the first `len` bytes of one layout to the first `len` bytes of another.
#[inline]
pub fn copy<A: Access>(
    (to, to_layout): (Mapped<Write>, &Layout),
    (from, from_layout): (Mapped<A>, &Layout),
    mut len: usize,
) {
    if to_layout.is_contiguous() && from_layout.is_contiguous() {
        return to
            .part(to_layout.hull().start, len)
            .copy_from(from.part(from_layout.hull().start, len));
    }
    let (mut to_cursor, mut from_cursor) = (to_layout.cursor(), from_layout.cursor());
    while len > 0 {
        let (to_run, from_run) = to_cursor.take_with(&mut from_cursor, len);
        copy_run(to, to_run, from, from_run);
        len -= to_run.size();
    }
}

/// A buffer in this process, which may have gaps.
#[derive(Clone)]
pub struct Buffer<'a, A> {
    pub(crate) memory: Mapped<'a, A>,
    pub(crate) layout: Layout,
}

impl<'a, A: Access> Buffer<'a, A> {
    /// The bytes of `layout`, from `address` on.
    ///
    /// # Safety
    /// Those bytes must allow access `A` for `'a`. The gaps between them are never touched.
    #[inline]
    pub unsafe fn new(address: *const u8, layout: Layout) -> Self {
        let hull = layout.hull();
        // SAFETY: the caller's promise.
        let bytes = unsafe { Bytes::new(address.wrapping_offset(hull.start), hull.len()) };
        Self { memory: Mapped(bytes, hull.start), layout }
    }

    /// A buffer of all these bytes, with no gaps.
    #[inline]
    pub fn whole(bytes: Bytes<'a, A>) -> Self {
        Self { memory: Mapped(bytes, 0), layout: Layout::bytes(bytes.len()) }
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.layout.size()
    }

    /// The same buffer, for reading.
    pub(crate) fn readable(&self) -> Buffer<'a, Read> {
        let Mapped(bytes, start) = self.memory;
        Buffer { memory: Mapped(bytes.readable(), start), layout: self.layout.clone() }
    }

    /// A copy of the buffer's first `len` bytes, with no gaps.
    pub(crate) fn pack(&self, len: usize) -> Box<[MaybeUninit<u8>]> {
        let mut packed = Box::new_uninit_slice(len);
        copy(
            // SAFETY: the range is only written.
            (Mapped(unsafe { Bytes::of_uninit(&mut packed) }, 0), &Layout::bytes(len)),
            (self.memory, &self.layout),
            len,
        );
        packed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A layout, and the offset of each of its bytes.
    fn random_layout(random: &mut fastrand::Rng, depth: u32) -> (Layout, Vec<isize>) {
        let (layout, offsets): (_, Vec<_>) = match random.u8(..3) {
            1 if depth > 0 => {
                let (inner, offsets) = random_layout(random, depth - 1);
                let count = random.isize(0..5);
                let stride = [inner.size as isize, random.isize(-9..20)][random.usize(..2)];
                let all = (0..count).flat_map(|i| offsets.iter().map(move |at| at + i * stride));
                (inner.repeat(count as usize, stride).unwrap(), all.collect())
            }
            2 if depth > 0 => {
                let (parts, offsets): (Vec<_>, Vec<_>) =
                    (0..random.u8(..4)).map(|_| random_layout(random, depth - 1)).unzip();
                (Layout::list(parts.into_iter().map(Some)).unwrap(), offsets.concat())
            }
            _ => {
                let len = random.usize(..7);
                (Layout::bytes(len), (0..len as isize).collect())
            }
        };
        let shift = random.isize(-3..4);
        (layout.shifted(shift).unwrap(), offsets.iter().map(|at| at + shift).collect())
    }

    fn offsets(run: &Run) -> impl Iterator<Item = isize> + use<> {
        run.blocks().flat_map(|(start, len)| start..start + len as isize)
    }

    #[test]
    fn chunks_and_pairs_visit_the_bytes_of_a_plain_list() {
        let mut random = fastrand::Rng::with_seed(11);
        for _ in 0..20_000 {
            let ((a, in_a), (b, in_b)) =
                (random_layout(&mut random, 4), random_layout(&mut random, 4));
            assert_eq!(a.size(), in_a.len());
            if let Some((low, high)) = in_a.iter().min().zip(in_a.iter().max()) {
                assert_eq!(a.hull(), *low..high + 1);
            }

            let element = random.usize(1..4);
            let mut seen = Vec::new();
            let len = a.size() / element * element;
            let max_bytes = random.usize(3..30);
            let each = |runs: &[Run], range: Range<usize>| {
                assert!(
                    range.start == seen.len()
                        && range.len() <= max_bytes
                        && range.len().is_multiple_of(element)
                );
                seen.extend(runs.iter().flat_map(offsets));
                Ok(())
            };
            a.chunks(len, element, (max_bytes, 2), each).unwrap();
            assert_eq!(seen, in_a[..len]);

            let len = a.size().min(b.size());
            let mut pairs = Vec::new();
            let (mut left, mut right) = (a.cursor(), b.cursor());
            while pairs.len() < len {
                let (x, y) = left.take_with(&mut right, len - pairs.len());
                assert_eq!((x.block, x.count), (y.block, y.count));
                pairs.extend(offsets(&x).zip(offsets(&y)));
            }
            assert_eq!(pairs, in_a.into_iter().zip(in_b).collect::<Vec<_>>());
        }
    }

    #[test]
    fn offsets_that_overflow_are_refused() {
        assert!(Layout::bytes(8).repeat(3, isize::MAX / 2).is_none());
        assert!(Layout::bytes(8).repeat(usize::MAX / 8, 0).is_none());
        assert!(Layout::bytes(8).shifted(isize::MAX - 7).is_none());
    }
}
