//! The control block: the words that synchronise one rank's side of one window. It is in the pool,
//! so every rank of the node can map it.
//!
//! Invariant: every accumulate on that rank's memory, by any process or thread, holds the block's
//! accumulate spinlock. So accumulates of any type and length are atomic with respect to each
//! other.

use crate::kernel::bytes::{Bytes, Write};
use crate::progress::waiter::pause;
use crate::sync::atomic::{AtomicU64, Ordering::*};

/// The index of a word in a control block. Each group of related words starts on a pair of cache
/// lines of its own.
#[derive(Clone, Copy)]
pub struct ControlWord(pub usize);

impl ControlWord {
    /// The counts of the locks that have been requested and released.
    pub const REQUESTS: Self = Self(0);
    pub const RELEASES: Self = Self(1);
    pub const ACCUMULATE_LOCK: Self = Self(16);
    /// The root of the tree of attachments, and a version that is odd while the tree changes.
    pub const ROOT: Self = Self(32);
    pub const VERSION: Self = Self(33);
    /// The number of notification counters that are in use.
    pub const COUNTERS: Self = Self(34);
    /// The number of access epochs to this rank that origins have completed.
    pub const COMPLETIONS: Self = Self(80);

    /// The word's offset in its block, in bytes.
    pub fn offset(self) -> u64 {
        8 * self.0 as u64
    }

    /// The pool offset of a segment of attachment entries.
    pub fn segment(number: usize) -> Self {
        Self(40 + number)
    }

    /// The number of barriers in which this round's signal has arrived.
    pub fn round(number: usize) -> Self {
        Self(96 + number)
    }

    /// Like [`Self::round`], for the barrier that frees the window. That barrier has words of its
    /// own so that it cannot be matched with an ordinary one.
    pub fn last_round(number: usize) -> Self {
        Self(128 + number)
    }

    /// The number of exposure epochs that `rank` has posted for this rank.
    pub fn posts(rank: usize) -> Self {
        Self(160 + rank)
    }

    /// A notification counter, in a window of `size` ranks.
    pub fn counter(index: usize, size: usize) -> Self {
        Self(Self::posts(size).0.next_multiple_of(16) + index)
    }
}

/// The most notification counters that a rank may have, in a window of `size` ranks.
pub fn max_counters(size: usize) -> usize {
    size.max(1024)
}

/// An atomic update of a control word.
#[derive(Clone, Copy)]
pub enum WordUpdate {
    /// Adds this amount. Adding 0 only reads the word.
    Add(u64),
    Store(u64),
}

impl WordUpdate {
    /// Updates `word`, and returns its old value (0 for a store). An addition acquires and
    /// releases, a read only acquires, and a store only releases.
    #[inline(always)]
    pub fn apply(self, word: &AtomicU64) -> u64 {
        // These pair with each other, and with the acquiring loads in `window::sync`.
        match self {
            Self::Add(0) => word.load(Acquire),
            Self::Add(value) => word.fetch_add(value, AcqRel),
            Self::Store(value) => {
                word.store(value, Release);
                0
            }
        }
    }
}

/// Runs `work` while holding `spinlock`. It calls `pause` whenever it finds the lock taken.
#[inline(always)]
pub fn with_spinlock<T>(
    spinlock: &AtomicU64,
    mut pause: impl FnMut(),
    work: impl FnOnce() -> T,
) -> T {
    while spinlock.compare_exchange(0, 1, Acquire, Relaxed).is_err() {
        while spinlock.load(Relaxed) != 0 {
            pause();
        }
    }
    let outcome = work();
    spinlock.store(0, Release); // Pairs with the exchange above.
    outcome
}

/// Shared memory as atomic words.
#[cfg(not(loom))]
#[inline]
pub fn words(bytes: Bytes<'static, Write>) -> &'static [AtomicU64] {
    bytes.words()
}

#[cfg(loom)]
pub fn words(_: Bytes<'static, Write>) -> &'static [AtomicU64] {
    unreachable!("loom's atomics cannot be in shared memory")
}

/// A control block that is mapped in this process.
#[derive(Clone, Copy)]
pub struct ControlBlock(&'static [AtomicU64]);

impl ControlBlock {
    /// The size of a control block in bytes, in a window of `size` ranks.
    pub fn len(size: usize) -> usize {
        8 * ControlWord::counter(max_counters(size), size).0
    }

    pub fn new(block: Bytes<'static, Write>) -> Self {
        Self(words(block))
    }

    #[inline(always)]
    pub fn word(self, ControlWord(index): ControlWord) -> &'static AtomicU64 {
        &self.0[index]
    }

    /// The block's bytes.
    pub fn block(self) -> Bytes<'static, Write> {
        // SAFETY: the bytes are atomics, which allow any access.
        unsafe { Bytes::new(self.0.as_ptr().cast(), size_of_val(self.0)) }
    }

    /// Runs `work` under the accumulate spinlock. `work` must be brief, and must not wait for
    /// another thread or process.
    #[inline(always)]
    pub fn with_accumulate_lock<T>(self, work: impl FnOnce() -> T) -> T {
        let mut tries = 0;
        with_spinlock(self.word(ControlWord::ACCUMULATE_LOCK), || pause(&mut tries), work)
    }
}
