//! Turning the used parts of large blocks into huge pages.
//!
//! Huge pages save page-table walks when accesses are scattered. Most systems give shared memory
//! only small pages when it is touched, and make a huge page only on request. So a thread
//! periodically scans the blocks that still have small pages, and asks for a huge page wherever at
//! least half of one has been touched. The thread ends when no such block is left.
//!
//! That work competes with the program for its CPU. Programs tend to fill their arrays, meet in a
//! barrier, and then start the phase that must be fast. So a barrier makes the huge pages that are
//! due, and the thread has nothing left to do in the phase that follows.

use super::symmetric::SymmetricRegion;
use crate::os::cancellation::Uncancellable;
use crate::os::executable::is_static;
use crate::os::mapping::{huge_page_size, page_size};
use crate::os::threads::LibraryThread;
use crate::sync::lock;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// The pause between two scans. It doubles while the program touches nothing new.
const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A scan that finds nothing is followed by a pause of at least this many times its duration, which
/// bounds the thread's share of a CPU.
const IDLE_PAUSE_FACTOR: u32 = 200;
/// After this many refusals in a row, the system is assumed to have no huge pages.
const MAX_REFUSALS: u32 = 16;
/// A barrier stops scanning after this many misses. A miss is a touched huge page that is not
/// pending, or of which less than half is touched.
const MAX_MISSES: usize = 32;
const NOTHING_DUE: usize = usize::MAX;

/// The offsets of the huge pages that lie wholly within these offsets of the heap. A heap whose
/// parts do not start on huge pages has none.
pub(super) fn within(
    heap: &SymmetricRegion,
    offsets: Range<usize>,
) -> impl ExactSizeIterator<Item = usize> + use<> {
    let size = huge_page_size();
    let end = if heap.stride().is_multiple_of(size) { offsets.end / size } else { 0 };
    (offsets.start.div_ceil(size)..end).map(move |page| page * size)
}

#[derive(Default)]
struct Candidates {
    heap: Option<Arc<SymmetricRegion>>,
    /// The offsets in the heap of the huge pages that have not been made.
    offsets: BTreeSet<usize>,
    refusals: u32,
    has_thread: bool,
}

/// The huge pages that this PE's heap should get once they are in use.
pub struct HugePages {
    /// The lowest offset of a block that is new or is being filled, or [`NOTHING_DUE`]. This is
    /// only a hint.
    due_from: AtomicUsize,
    pending: Mutex<Candidates>,
}

impl Default for HugePages {
    fn default() -> Self {
        Self { due_from: NOTHING_DUE.into(), pending: Mutex::default() }
    }
}

impl HugePages {
    /// Adds the huge pages that lie wholly within these offsets, and starts the thread if need be.
    pub(super) fn add(self: &Arc<Self>, heap: &Arc<SymmetricRegion>, offsets: Range<usize>) {
        let pages = within(heap, offsets.clone());
        if pages.len() == 0 {
            return;
        }
        let mut pending = lock(&self.pending);
        pending.heap = Some(heap.clone());
        pending.offsets.extend(pages);
        self.due_from.fetch_min(offsets.start, Relaxed);
        // A statically linked program could not fork any more once it had a second thread.
        if !pending.has_thread && !is_static() {
            let this = self.clone();
            pending.has_thread =
                LibraryThread::Pages.start(move || this.scan_periodically()).is_ok();
        }
    }

    /// Forgets the huge pages that overlap these offsets, whose memory is about to be returned to
    /// the system.
    pub(super) fn remove(&self, offsets: Range<usize>) {
        let overlapping = offsets.start / huge_page_size() * huge_page_size()..offsets.end;
        lock(&self.pending).offsets.extract_if(overlapping, |_| true).for_each(drop);
    }

    /// Runs `work` while no huge page is being made. Before Linux 6.4, a huge page that is being
    /// made may look like a hole in the file.
    pub(super) fn while_paused<T>(&self, work: impl FnOnce() -> T) -> T {
        let _pending = lock(&self.pending);
        work()
    }

    /// Makes the huge pages that are due, if there may be any. Barriers call this.
    #[inline(always)]
    pub fn catch_up(&self) {
        if self.due_from.load(Relaxed) != NOTHING_DUE {
            self.make_now();
        }
    }

    #[cold]
    #[inline(never)]
    fn make_now(&self) {
        let _uncancellable = Uncancellable::begin();
        self.make_due(self.due_from.swap(NOTHING_DUE, Relaxed), MAX_MISSES);
    }

    /// Scans from the offset `from` on, and stops after this many `misses`. Returns whether it made
    /// a huge page.
    fn make_due(&self, mut from: usize, mut misses: usize) -> bool {
        let (size, mut has_made_one) = (huge_page_size(), false);
        while misses > 0 {
            // The lock is held for one page at a time, so that an allocation never waits for long.
            let Candidates { heap, offsets, refusals, .. } = &mut *lock(&self.pending);
            let Some((heap, &next)) = heap.as_ref().zip(offsets.range(from..).next()) else {
                break;
            };
            let Some(touched) = heap.touched(next..heap.own().len(), 1).next() else { break };
            let offset = touched.start / size * size;
            from = offset + size;
            if !offsets.contains(&offset) || heap.resident(offset) * page_size() < size / 2 {
                misses -= 1;
                continue;
            }
            // A page that is being faulted in at this moment makes the request fail, so it is tried
            // again later.
            if heap.make_huge(offset) {
                (*refusals, has_made_one) = (0, true);
                self.due_from.fetch_min(offset, Relaxed);
                offsets.remove(&offset);
            } else if *refusals < MAX_REFUSALS {
                *refusals += 1;
            } else {
                offsets.clear();
            }
        }
        has_made_one
    }

    fn scan_periodically(&self) {
        let mut pause = SHORTEST_PAUSE;
        loop {
            std::thread::sleep(pause);
            let start = Instant::now();
            if self.make_due(0, usize::MAX) {
                pause = SHORTEST_PAUSE;
            } else {
                pause = (2 * pause).min(LONGEST_PAUSE).max(start.elapsed() * IDLE_PAUSE_FACTOR);
            }
            let mut pending = lock(&self.pending);
            if pending.offsets.is_empty() {
                pending.has_thread = false;
                return;
            }
        }
    }
}
