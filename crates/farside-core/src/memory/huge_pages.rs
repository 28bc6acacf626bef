//! Turning the used parts of large blocks into huge pages.
//!
//! Huge pages spare scattered accesses their page walks. Most systems give shared memory only small pages when it
//! is touched, and make a huge one only on request. So a thread looks now and then at the blocks that still have
//! small pages, and asks for a huge page wherever half of one has been touched. It ends when no such block is left.

use super::region::Region;
use crate::sys::executable::is_static;
use crate::sys::lock;
use crate::sys::mapping::{HUGE_PAGE, page_size};
use crate::sys::threads::Own;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// The pause between two looks. It doubles while the program touches nothing new.
const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// Looks that find nothing take at most one part in this many of a CPU.
const IDLE_SHARE: u32 = 200;
/// After this many refusals in a row, the system is taken to have no huge pages to give.
const REFUSALS: u32 = 16;

#[derive(Default)]
struct Pending {
    /// The offsets in the heap of the huge pages that have not been made.
    offsets: BTreeSet<usize>,
    has_thread: bool,
}

/// The huge pages that this PE's heap should get once they are in use.
#[derive(Default)]
pub struct HugePages(Arc<Mutex<Pending>>);

impl HugePages {
    /// Adds those that lie wholly within these offsets.
    pub fn add(&self, heap: &Arc<Region>, offsets: Range<usize>) {
        let pages = offsets.start.div_ceil(HUGE_PAGE)..offsets.end / HUGE_PAGE;
        // A statically linked program could not fork any more once it had a second thread.
        if pages.is_empty() || is_static() {
            return;
        }
        let mut pending = lock(&self.0);
        pending.offsets.extend(pages.map(|page| page * HUGE_PAGE));
        if !pending.has_thread {
            let (shared, heap) = (self.0.clone(), heap.clone());
            pending.has_thread = Own::Pages.start(move || promote(&shared, &heap)).is_ok();
        }
    }

    /// Forgets those that overlap these offsets, whose memory is about to be given back.
    pub fn remove(&self, offsets: Range<usize>) {
        let overlapping = offsets.start / HUGE_PAGE * HUGE_PAGE..offsets.end;
        lock(&self.0).offsets.extract_if(overlapping, |_| true).for_each(drop);
    }
}

fn promote(pending: &Mutex<Pending>, heap: &Region) {
    let (mut pause, mut refusals) = (SHORTEST_PAUSE, 0);
    loop {
        std::thread::sleep(pause);
        let (start, mut has_made_one, mut from) = (Instant::now(), false, 0);
        loop {
            // The lock is held for one page at a time, so that an allocation never waits for long.
            let mut pending = lock(pending);
            if pending.offsets.is_empty() || refusals == REFUSALS {
                *pending = Pending::default();
                return;
            }
            let Some(&next) = pending.offsets.range(from..).next() else { break };
            let Some(touched) = heap.touched(next..heap.own().len(), 1).next() else { break };
            let offset = touched.start / HUGE_PAGE * HUGE_PAGE;
            from = offset + HUGE_PAGE;
            if pending.offsets.contains(&offset)
                && heap.resident(offset) * page_size() >= HUGE_PAGE / 2
            {
                // A page that is being faulted in at this moment makes the request fail, so it is tried again.
                let is_made = heap.make_huge(offset);
                refusals = if is_made { 0 } else { refusals + 1 };
                has_made_one |= is_made && pending.offsets.remove(&offset);
            }
        }
        pause = match has_made_one {
            true => SHORTEST_PAUSE,
            false => (2 * pause).min(LONGEST_PAUSE).max(start.elapsed() * IDLE_SHARE),
        };
    }
}
