//! The ring in which a batch keeps its atomics.
//!
//! Invariant: only the owning thread fills slots, from `head` on. The thread that holds
//! `drain_lock` applies the slots from `tail` to `head`, in order.

use super::route::NonFetching;
use crate::kernel::bytes::{Bytes, Write, prefetch};
use crate::sync::atomic::Update;
use crate::sync::lock;
use crate::transport::shm::Operation;
use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};

/// More than the number of cache misses that a core can have outstanding.
const SLOTS: usize = 32;

type BatchEntry = Cell<Option<(Bytes<'static, Write>, Update<u64>)>>;

#[derive(Default)]
pub(super) struct BatchRing {
    pub is_open: AtomicBool,
    head: AtomicUsize,
    tail: AtomicUsize,
    drain_lock: Mutex<()>,
    slots: [BatchEntry; SLOTS],
}

// SAFETY: by the invariant, one thread at a time accesses a slot. The release stores to `head` and
// `tail` hand the slot to the next thread.
unsafe impl Sync for BatchRing {}

impl BatchRing {
    /// Prefetches `word`, and queues its update. Only the owning thread calls this.
    #[inline(always)]
    pub fn push(&self, word: Bytes<'static, Write>, update: Update<u64>) {
        prefetch(word.start());
        let head = self.head.load(Relaxed);
        // Pairs with the store in `apply`.
        if head - self.tail.load(Acquire) == SLOTS {
            self.apply(head - SLOTS / 2);
        }
        self.slots[head % SLOTS].set(Some((word, update)));
        self.head.store(head + 1, Release);
    }

    /// Applies all pending atomics.
    #[inline]
    pub fn drain(&self) {
        self.drain_to(self.head());
    }

    /// Applies the pending atomics whose position is below `end`.
    #[inline]
    pub fn drain_to(&self, end: usize) {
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
    pub fn head(&self) -> usize {
        self.head.load(Acquire) // Pairs with the store in `push`.
    }
}
