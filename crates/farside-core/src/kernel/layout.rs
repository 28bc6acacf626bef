//! Layouts: which bytes of a buffer take part in a transfer, and in which order.
//!
//! A layout is a tree, so it is as small as its description. Walking it gives runs of equal blocks.

use super::bytes::{Access, Bytes, Read, Write};
use super::strided::{self, Blocks};
use crate::error::Result;
use bytemuck::{Pod, Zeroable};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;

/// `count` blocks of `block` bytes, from `start` on, each `stride` bytes after the last.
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

    /// From its lowest byte to past its highest, unless it is empty or that overflows.
    pub fn hull(&self) -> Option<Range<isize>> {
        let block = isize::try_from(self.block).ok().filter(|&block| block > 0)?;
        spread(self.start..self.start.checked_add(block)?, self.count, self.stride)
    }

    /// The start and the length of each block.
    pub fn blocks(self) -> impl Iterator<Item = (isize, usize)> {
        (0..self.count as isize).map(move |i| (self.start + i * self.stride, self.block))
    }
}

fn spread(hull: Range<isize>, count: usize, stride: isize) -> Option<Range<isize>> {
    let last = isize::try_from(count.checked_sub(1)?).ok()?.checked_mul(stride)?;
    let (start, end) = (hull.start.checked_add(last.min(0))?, hull.end.checked_add(last.max(0))?);
    end.checked_sub(start).map(|_| start..end)
}

#[derive(Clone, Debug)]
enum Shape {
    Blocks { block: usize, count: usize, stride: isize },
    Repeat { count: usize, stride: isize, inner: Arc<Layout> },
    List(Arc<[Layout]>),
}

/// Offsets from a buffer's address. A constructor gives `None` if they would overflow.
#[derive(Clone, Debug)]
pub struct Layout {
    shape: Shape,
    /// What is added to the shape's offsets.
    shift: isize,
    size: usize,
    hull: Range<isize>,
}

impl Layout {
    /// The first `len` bytes, which are no more than `isize::MAX`.
    #[inline]
    pub fn bytes(len: usize) -> Self {
        Self {
            shape: Shape::Blocks { block: len, count: 1, stride: 0 },
            shift: 0,
            size: len,
            hull: 0..len as isize,
        }
    }

    /// The bytes that it holds.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// From its lowest byte to past its highest.
    #[inline]
    pub fn hull(&self) -> Range<isize> {
        self.hull.clone()
    }

    /// Whether it is its hull, in order.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        matches!(self.shape, Shape::Blocks { count: 1, .. })
    }

    /// The same bytes, this much higher.
    #[inline]
    pub fn shifted(self, by: isize) -> Option<Self> {
        let hull = self.hull.start.checked_add(by)?..self.hull.end.checked_add(by)?;
        Some(Self { shift: self.shift.wrapping_add(by), hull, ..self })
    }

    /// `count` copies, each `stride` bytes after the last.
    #[inline]
    pub fn repeat(&self, count: usize, stride: isize) -> Option<Self> {
        let size = self.size.checked_mul(count).filter(|&size| size <= isize::MAX as usize)?;
        if size == 0 {
            return Some(Self::bytes(0));
        } else if count == 1 {
            return Some(self.clone());
        }
        let (shape, shift) = match self.shape {
            Shape::Blocks { block, count: 1, .. } if stride == block as isize => {
                (Shape::Blocks { block: size, count: 1, stride: 0 }, self.shift)
            }
            Shape::Blocks { block, count: 1, .. } => {
                (Shape::Blocks { block, count, stride }, self.shift)
            }
            Shape::Blocks { block, count: each, stride: step }
                if step.checked_mul(each as isize) == Some(stride) =>
            {
                (Shape::Blocks { block, count: each * count, stride: step }, self.shift)
            }
            _ => (Shape::Repeat { count, stride, inner: self.clone().into() }, 0),
        };
        Some(Self { shape, shift, size, hull: spread(self.hull(), count, stride)? })
    }

    /// One part after another.
    pub fn list(parts: impl IntoIterator<Item = Option<Self>>) -> Option<Self> {
        let (mut list, mut size) = (Vec::<Self>::new(), 0usize);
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
        Some(Self { shape: Shape::List(list.into()), shift: 0, size, hull })
    }

    /// Walks it from its start.
    pub(crate) fn cursor(&self) -> Cursor<'_> {
        let mut cursor = Cursor { stack: Vec::new(), run: Run::zeroed(), used: 0 };
        cursor.descend(self, 0);
        cursor
    }

    /// Cuts its first `len` bytes into chunks of whole elements, and calls `each` with a chunk's runs and
    /// its place among those bytes. A chunk has up to `most` bytes, and about `runs` runs at most.
    #[inline]
    pub(crate) fn chunks(
        &self,
        len: usize,
        element: usize,
        (most, runs): (usize, usize),
        mut each: impl FnMut(&[Run], Range<usize>) -> Result<()>,
    ) -> Result<()> {
        if self.is_contiguous() && len <= most {
            return each(&[Run::whole(self.hull.start, len)], 0..len);
        }
        let (mut cursor, mut chunk, mut done) = (self.cursor(), Vec::new(), 0);
        while done < len {
            let (mut room, mut filled) = ((most / element * element).min(len - done), 0);
            chunk.clear();
            while filled < room {
                let run = cursor.take(room - filled);
                filled += run.size();
                chunk.push(run);
                if chunk.len() == runs {
                    room = room.min(filled.next_multiple_of(element));
                }
            }
            each(&chunk, done..done + filled)?;
            done += filled;
        }
        Ok(())
    }
}

/// A place in a layout. Its user takes no more bytes than the layout has.
pub struct Cursor<'a> {
    /// The nodes above the current run, each with its shift and its next child.
    stack: Vec<(&'a Shape, isize, usize)>,
    /// What is left of the current run, and how much of its first block has been taken.
    run: Run,
    used: usize,
}

impl<'a> Cursor<'a> {
    fn descend(&mut self, layout: &'a Layout, base: isize) {
        let start = base.wrapping_add(layout.shift);
        match layout.shape {
            Shape::Blocks { block, count, stride } => {
                self.run = Run { start, block, count, stride }
            }
            _ => self.stack.push((&layout.shape, start, 0)),
        }
    }

    fn peek(&mut self) -> Run {
        while self.run.count == 0 {
            let (shape, base, next) = self.stack.last_mut().expect("bytes are left");
            let child = match *shape {
                Shape::Repeat { count, stride, inner } if *next < *count => {
                    Some((&**inner, base.wrapping_add(*next as isize * stride)))
                }
                Shape::List(parts) => parts.get(*next).map(|part| (part, *base)),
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

    /// The next run, of up to `most` bytes.
    pub fn take(&mut self, most: usize) -> Run {
        let run = self.peek();
        if most < run.block {
            self.used += most;
            return Run::whole(run.start, most);
        }
        let count = run.count.min(most / run.block);
        self.run.start = self.run.start.wrapping_add(self.run.stride.wrapping_mul(count as isize));
        (self.run.count, self.used) = (self.run.count - count, 0);
        Run { count, ..run }
    }

    /// The next runs of both, with equal blocks and counts, of up to `most` bytes.
    pub fn take_with(&mut self, other: &mut Cursor, most: usize) -> (Run, Run) {
        let (mine, theirs) = (self.peek(), other.peek());
        let block = mine.block.min(theirs.block).min(most);
        let fitting = |run: Run| if run.block == block { run.count } else { run.block / block };
        let count = fitting(mine).min(fitting(theirs)).min(most / block);
        let cut = |run: Run, whole: Run| Run {
            block,
            count,
            stride: if whole.block == block { run.stride } else { block as isize },
            ..run
        };
        (cut(self.take(block * count), mine), cut(other.take(block * count), theirs))
    }
}

/// Memory of this process, and the offset that its first byte has in some layouts.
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
pub fn copy_run<A: Access>(to: Mapped<Write>, there: Run, from: Mapped<A>, here: Run) {
    if there.count == 1 {
        return to.part(there.start, there.block).copy_from(from.part(here.start, here.block));
    }
    let ((to, there), (from, here)) = (to.blocks(there), from.blocks(here));
    strided::copy(to, there, from, here);
}

/// Copies the first `len` bytes of one layout to those of another.
#[inline]
pub fn copy<A: Access>(
    (to, there): (Mapped<Write>, &Layout),
    (from, here): (Mapped<A>, &Layout),
    mut len: usize,
) {
    if there.is_contiguous() && here.is_contiguous() {
        return to.part(there.hull().start, len).copy_from(from.part(here.hull().start, len));
    }
    let (mut there, mut here) = (there.cursor(), here.cursor());
    while len > 0 {
        let (there, here) = there.take_with(&mut here, len);
        copy_run(to, there, from, here);
        len -= there.size();
    }
}

/// Memory of the origin.
#[derive(Clone)]
pub struct Buffer<'a, A> {
    pub(crate) memory: Mapped<'a, A>,
    pub(crate) layout: Layout,
}

impl<'a, A: Access> Buffer<'a, A> {
    /// The bytes of `layout`, from `address` on.
    ///
    /// # Safety
    /// They allow access `A` for `'a`. The gaps between them are never touched.
    #[inline]
    pub unsafe fn new(address: *const u8, layout: Layout) -> Self {
        let hull = layout.hull();
        // SAFETY: the caller's promise.
        let bytes = unsafe { Bytes::new(address.wrapping_offset(hull.start), hull.len()) };
        Self { memory: Mapped(bytes, hull.start), layout }
    }

    /// All of these bytes.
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

    /// Its first `len` bytes, with no gaps.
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
                let ((inner, offsets), count) =
                    (random_layout(random, depth - 1), random.isize(0..5));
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

            let (element, mut seen) = (random.usize(1..4), Vec::new());
            let (len, most) = (a.size() / element * element, random.usize(3..30));
            let each = |runs: &[Run], place: Range<usize>| {
                assert!(
                    place.start == seen.len()
                        && place.len() <= most
                        && place.len().is_multiple_of(element)
                );
                seen.extend(runs.iter().flat_map(offsets));
                Ok(())
            };
            a.chunks(len, element, (most, 2), each).unwrap();
            assert_eq!(seen, in_a[..len]);

            let (len, mut pairs, mut left, mut right) =
                (a.size().min(b.size()), Vec::new(), a.cursor(), b.cursor());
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
