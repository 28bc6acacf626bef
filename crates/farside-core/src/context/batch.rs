//! Batches of on-node atomics. Each target word is prefetched when the atomic is issued, and
//! updated a few calls later when its cache line has arrived, so that the cache misses overlap.
//!
//! Invariant: only the owning thread fills slots, from `head` on. The thread that holds
//! `drain_lock` applies the slots from `tail` to `head`, in order. While the batch is open the
//! agent drains it periodically, so no atomic is delayed for long.

use super::shared::SharedContexts;
use crate::context::route::NonFetching;
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Write, prefetch};
use crate::progress::agent::{Agent, Effort, Executor, Queue, WorkStatus};
use crate::sync::atomic::Update;
use crate::sync::lock;
use crate::transport::shm::Operation;
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};
use std::sync::{Arc, Mutex};

/// More than the number of cache misses that a core can have outstanding.
const SLOTS: usize = 32;

type BatchEntry = Cell<Option<(Bytes<'static, Write>, Update<u64>)>>;

#[derive(Default)]
pub(super) struct BatchRing {
    is_open: AtomicBool,
    head: AtomicUsize,
    tail: AtomicUsize,
    drain_lock: Mutex<()>,
    slots: [BatchEntry; SLOTS],
}

// SAFETY: by the invariant, one thread at a time accesses a slot. The release stores to `head` and
// `tail` hand the slot to the next thread.
unsafe impl Sync for BatchRing {}

impl BatchRing {
    /// Applies all pending atomics.
    #[inline]
    pub(super) fn drain(&self) {
        self.drain_to(self.head());
    }

    /// Applies the pending atomics whose position is below `end`.
    #[inline]
    fn drain_to(&self, end: usize) {
        // Pairs with the store in `apply`.
        if self.tail.load(Acquire) < end {
            self.apply(end);
        }
    }

    #[inline(never)]
    fn apply(&self, end: usize) {
        let _guard = lock(&self.drain_lock);
        let held = (self.tail.load(Relaxed)..end).filter_map(|at| self.slots[at % SLOTS].get());
        for (word, update) in held {
            match word.len() {
                4 => NonFetching(update.map(|bits| bits as u32)).apply(word),
                _ => NonFetching(update).apply(word),
            }
        }
        self.tail.fetch_max(end, Release);
    }

    #[inline]
    fn head(&self) -> usize {
        self.head.load(Acquire) // Pairs with the store in `hold`.
    }
}

/// The agent's task for a batch. Each time it is polled, it applies the atomics that were already
/// pending at the previous poll.
struct Sweeper {
    ring: Arc<BatchRing>,
    seen: usize,
}

impl Executor for Sweeper {
    type Work = ();
    const IS_COLLECTIVE: bool = false;

    fn advance(&mut self, (): &mut (), _: Effort) -> Result<WorkStatus> {
        self.ring.drain_to(std::mem::replace(&mut self.seen, self.ring.head()));
        Ok(if self.ring.is_open.load(Relaxed) { WorkStatus::Paused } else { WorkStatus::Done })
    }

    /// Always 0. Reporting progress would make the agent spin, and compete with the owning thread.
    fn steps_taken(&self) -> u64 {
        0
    }

    fn abandon(&mut self) {
        self.ring.is_open.store(false, Relaxed);
    }
}

/// The atomics that one context is holding back.
pub struct Batch {
    owner: usize,
    ring: Arc<BatchRing>,
    sweeper: Arc<Queue<Sweeper>>,
    /// The list through which barriers drain the batch, or `None` for a private context.
    shared: Option<Arc<SharedContexts>>,
}

/// A number that no other living thread has.
#[inline(always)]
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

impl Batch {
    /// A closed batch, which only the calling thread may fill. For a private context, `shared` is
    /// `None`.
    pub fn new(agent: &Arc<Agent>, shared: Option<&Arc<SharedContexts>>) -> Self {
        let ring = Arc::<BatchRing>::default();
        let sweeper = Queue::new(agent, Sweeper { ring: ring.clone(), seen: 0 });
        if let Some(shared) = shared {
            shared.add_batch(&ring);
        }
        Self { owner: this_thread(), ring, sweeper, shared: shared.cloned() }
    }

    /// Starts to accept atomics.
    pub fn open(&self) {
        self.ring.is_open.store(true, Relaxed);
        // If the sweeper's previous work item is still pending, its next poll finds the batch open,
        // so no new one is needed.
        if self.sweeper.edit(|_| ()).is_ok() {
            self.sweeper.start(());
        }
    }

    /// Applies the pending atomics, and accepts no more.
    pub fn close(&self) {
        self.ring.is_open.store(false, Relaxed);
        self.drain();
    }

    /// Applies the pending atomics.
    #[inline]
    pub fn drain(&self) {
        self.ring.drain();
    }

    /// Queues an update of a word of 4 or 8 bytes. Returns `false`, and does nothing, if the batch
    /// is closed or belongs to another thread.
    #[inline(always)]
    pub fn hold(&self, word: Bytes<'static, Write>, update: Update<u64>) -> bool {
        let ring = &*self.ring;
        if !ring.is_open.load(Relaxed) || this_thread() != self.owner {
            return false;
        }
        prefetch(word.start());
        let head = ring.head.load(Relaxed);
        // Pairs with the store in `apply`.
        if head - ring.tail.load(Acquire) == SLOTS {
            ring.apply(head - SLOTS / 2);
        }
        ring.slots[head % SLOTS].set(Some((word, update)));
        ring.head.store(head + 1, Release);
        true
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.close();
        if let Some(shared) = &self.shared {
            shared.remove_batch(&self.ring);
        }
    }
}
