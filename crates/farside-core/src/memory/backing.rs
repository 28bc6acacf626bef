//! The memory behind this PE's heap.
//!
//! A page gets its memory when a PE first touches it, as with `malloc`. A heap that *commits*
//! instead gives a block all of its memory before the program gets the block. Every PE makes the
//! same calls, so all PEs agree on which chunks are in use.

use super::huge_pages::{self, HugePages};
use super::symmetric::SymmetricRegion;
use crate::kernel::bytes::{Read, Write};
use crate::os::mapping::huge_page_size;
use std::io;
use std::ops::Range;
use std::sync::Arc;

/// The heap comes into use in chunks of this size, so that most small allocations need no system
/// call.
pub const CHUNK: usize = 256 << 10;

/// Writing a core dump allocates every page in the dump. So a block of at least this length is left
/// out of core dumps, unless it is committed.
const DUMP_LIMIT: usize = 32 << 20;

/// Which parts of the heap may have memory.
pub struct Backing {
    heap: Arc<SymmetricRegion>,
    /// For each chunk, whether it has been part of a block since its memory was last returned to
    /// the system. Unused chunks hold zeros.
    is_used: Vec<bool>,
    /// Whether pages are never returned to the system. A GPU has pinned them, and would go on using
    /// the old page after its return.
    keeps_pages: bool,
    huge_pages: Arc<HugePages>,
}

impl Backing {
    /// The backing of a heap in which no chunk is in use.
    pub fn new(heap: Arc<SymmetricRegion>, huge_pages: Arc<HugePages>) -> Self {
        Self { heap, is_used: Vec::new(), keeps_pages: false, huge_pages }
    }

    /// Stops returning pages to the system.
    pub fn keep_pages(&mut self) {
        self.keeps_pages = true;
    }

    /// Among the chunks that overlap these offsets, the runs of those whose state equals `is_used`.
    fn runs(&self, offsets: Range<usize>, is_used: bool) -> Vec<Range<usize>> {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for chunk in offsets.start / CHUNK..offsets.end.div_ceil(CHUNK) {
            if self.is_used.get(chunk).is_some_and(|&is| is) == is_used {
                match runs.last_mut() {
                    Some(run) if run.end == chunk * CHUNK => run.end += CHUNK,
                    _ => runs.push(chunk * CHUNK..(chunk + 1) * CHUNK),
                }
            }
        }
        runs
    }

    /// The bytes that a block at these offsets would bring into use.
    pub fn unused(&self, offsets: Range<usize>) -> usize {
        self.runs(offsets, false).iter().map(Range::len).sum()
    }

    /// Calls `visit` for pieces of these offsets that together cover every nonzero byte.
    fn each_touched(&self, offsets: Range<usize>, mut visit: impl FnMut(Range<usize>)) {
        // A short range is not worth a system call.
        if offsets.len() <= CHUNK {
            return visit(offsets);
        }
        self.huge_pages.while_paused(|| self.heap.touched(offsets, CHUNK).for_each(visit));
    }

    /// About how many of the bytes at these offsets have no memory yet.
    pub fn untouched(&self, offsets: Range<usize>) -> usize {
        let mut bytes = offsets.len();
        self.each_touched(offsets, |piece| bytes -= piece.len());
        bytes
    }

    /// Zeroes these offsets. Untouched pages stay untouched.
    pub fn zero(&self, offsets: Range<usize>) {
        for run in self.runs(offsets.clone(), true) {
            self.each_touched(run.start.max(offsets.start)..run.end.min(offsets.end), |piece| {
                self.heap
                    .span::<Write>(self.heap.start() + piece.start, piece.len())
                    .local()
                    .zero();
            });
        }
    }

    /// Copies the bytes at these offsets to the offset `to`, without touching the source's
    /// untouched pages or their destinations.
    pub fn copy(&self, offsets: Range<usize>, to: usize) {
        let (heap, start) = (&self.heap, self.heap.start());
        if offsets.len() > CHUNK {
            self.zero(to..to + offsets.len());
        }
        self.each_touched(offsets.clone(), |piece| {
            let dest = heap.span::<Write>(start + to + (piece.start - offsets.start), piece.len());
            dest.local().copy_from(heap.span::<Read>(start + piece.start, piece.len()).local());
        });
    }

    /// Commits memory for the unused chunks that overlap these offsets. The caller must then call
    /// [`Self::take`] or [`Self::abandon`].
    pub fn commit(&self, offsets: Range<usize>) -> io::Result<()> {
        for run in self.runs(offsets, false) {
            // The kernel makes a huge page only where a small page exists, so one byte is committed
            // first. After the first refusal, asking for more huge pages would only waste time.
            let is_made = |&offset: &usize| {
                self.heap.commit(offset..offset + 1).is_ok() && self.heap.make_huge(offset)
            };
            let made = huge_pages::within(&self.heap, run.clone()).take_while(is_made).count();
            let first = run.start.next_multiple_of(huge_page_size()).min(run.end);
            self.heap.commit(run.start..first)?;
            self.heap.commit(first + made * huge_page_size()..run.end)?;
        }
        Ok(())
    }

    /// Returns the memory that [`Self::commit`] got to the system, unless a NIC has pinned some of it.
    pub fn abandon(&self, offsets: Range<usize>, is_pinned: bool) {
        if !self.keeps_pages && !is_pinned {
            self.runs(offsets, false).into_iter().for_each(|run| self.release(run));
        }
    }

    /// Marks the chunks that overlap these offsets as in use.
    pub fn take(&mut self, offsets: Range<usize>, is_committed: bool) {
        for run in self.runs(offsets, false) {
            self.is_used.resize(self.is_used.len().max(run.end / CHUNK), false);
            self.is_used[run.start / CHUNK..run.end / CHUNK].fill(true);
            self.heap.set_dumped(run.clone(), is_committed || run.len() < DUMP_LIMIT);
            if !is_committed {
                self.huge_pages.add(&self.heap, run);
            }
        }
    }

    /// Returns the chunks that lie wholly within these offsets to the system. If a NIC has pinned some of them, it
    /// would go on using the old pages, so the chunks are only zeroed.
    pub fn trim(&mut self, offsets: Range<usize>, is_pinned: bool) {
        let chunks = offsets.start.div_ceil(CHUNK)..self.is_used.len().min(offsets.end / CHUNK);
        if !chunks.is_empty() && !self.keeps_pages {
            let offsets = chunks.start * CHUNK..chunks.end * CHUNK;
            if is_pinned {
                self.zero(offsets)
            } else {
                self.release(offsets)
            }
            self.is_used[chunks].fill(false);
        }
    }

    /// Returns the memory at these offsets to the system. If that fails, this zeroes the bytes,
    /// since unused chunks must hold zeros.
    fn release(&self, offsets: Range<usize>) {
        self.huge_pages.remove(offsets.clone());
        self.heap.set_dumped(offsets.clone(), false);
        if !self.heap.release(offsets.clone()) {
            self.zero(offsets);
        }
    }
}
