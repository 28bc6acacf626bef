//! Batches of atomics on a node. Each word is prefetched, and changed a few calls later when it has come,
//! so that the cache misses overlap.
//!
//! Invariant: one thread, the owner, fills the slots from `head` on. Whoever holds `turn` does those from
//! `tail` to `head`, in order. While the batch is open the agent looks in, so nothing is held for long.

use super::shared::SharedContexts;
use crate::context::route::NonFetching;
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Write, prefetch};
use crate::progress::agent::{Agent, Effort, Executor, Queue, Stop};
use crate::sync::atomic::Update;
use crate::sync::lock;
use crate::transport::shm::Operation;
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};
use std::sync::{Arc, Mutex};

/// More than the misses that a core can have under way.
const SLOTS: usize = 32;

type Slot = Cell<Option<(Bytes<'static, Write>, Update<u64>)>>;

#[derive(Default)]
pub(super) struct Ring {
    is_open: AtomicBool,
    head: AtomicUsize,
    tail: AtomicUsize,
    turn: Mutex<()>,
    slots: [Slot; SLOTS],
}

// SAFETY: by the invariant, one thread at a time touches a slot, and `head` and `tail` pass it on.
unsafe impl Sync for Ring {}

impl Ring {
    /// Does all that is held.
    #[inline]
    pub(super) fn drain(&self) {
        self.drain_to(self.head());
    }

    /// Does what was held before `head` was `end`.
    #[inline]
    fn drain_to(&self, end: usize) {
        // Pairs with the store in `apply`.
        if self.tail.load(Acquire) < end {
            self.apply(end);
        }
    }

    #[inline(never)]
    fn apply(&self, end: usize) {
        let _turn = lock(&self.turn);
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

/// At each look, it does what was held at the last.
struct Sweeper {
    ring: Arc<Ring>,
    seen: usize,
}

impl Executor for Sweeper {
    type Work = ();
    const IS_COLLECTIVE: bool = false;

    fn advance(&mut self, (): &mut (), _: Effort) -> Result<Stop> {
        self.ring.drain_to(std::mem::replace(&mut self.seen, self.ring.head()));
        Ok(if self.ring.is_open.load(Relaxed) { Stop::Paused } else { Stop::Done })
    }

    /// It never reports a step, which would have the agent spin beside the owner.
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
    ring: Arc<Ring>,
    sweeper: Arc<Queue<Sweeper>>,
    /// What barriers drain it through, unless its context is private.
    shared: Option<Arc<SharedContexts>>,
}

/// A number that no other living thread has.
#[inline(always)]
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

impl Batch {
    /// A closed batch, which only the calling thread will fill. A private context's has no `shared`.
    pub fn new(agent: &Arc<Agent>, shared: Option<&Arc<SharedContexts>>) -> Self {
        let ring = Arc::<Ring>::default();
        let sweeper = Queue::new(agent, Sweeper { ring: ring.clone(), seen: 0 });
        if let Some(shared) = shared {
            shared.add_batch(&ring);
        }
        Self { owner: this_thread(), ring, sweeper, shared: shared.cloned() }
    }

    /// Begins to hold atomics.
    pub fn open(&self) {
        self.ring.is_open.store(true, Relaxed);
        // If the last order is still pending, its next look finds the batch open.
        if self.sweeper.edit(|_| ()).is_ok() {
            self.sweeper.start(());
        }
    }

    /// Does what it holds, and holds no more.
    pub fn close(&self) {
        self.ring.is_open.store(false, Relaxed);
        self.drain();
    }

    /// Does what it holds.
    #[inline]
    pub fn drain(&self) {
        self.ring.drain();
    }

    /// Takes an update of a word of 4 or 8 bytes, and returns whether it did.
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
