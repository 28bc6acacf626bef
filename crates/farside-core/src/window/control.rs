//! The control block: the words that synchronise one rank's side of one window. It is in the pool,
//! so every rank of the node can map it.

use super::stripes::Stripes;
use crate::kernel::bytes::{Bytes, Write};
use crate::progress::waiter::pause;
use crate::sync::atomic::{AtomicU64, Ordering::*, Update};
use crate::transport::shm::Atomic;

/// The index of a word in a control block. Each group of related words starts on a pair of cache
/// lines of its own.
#[derive(Clone, Copy)]
pub struct ControlWord(pub usize);

impl ControlWord {
    /// Who holds this rank's lock, and who is first in line for it.
    pub const LOCK_STATE: Self = Self(0);
    /// The number of times that the release of a lock has woken this rank.
    pub const LOCK_WAKEUPS: Self = Self(16);
    /// The root of the tree of attachments, and a version that is odd while the tree changes.
    pub const ROOT: Self = Self(32);
    pub const VERSION: Self = Self(33);
    /// The number of notification counters that are in use.
    pub const COUNTERS: Self = Self(34);
    /// The length and the displacement unit of the memory that this rank made the window with.
    pub const LEN: Self = Self(35);
    pub const UNIT: Self = Self(36);
    /// The number of access epochs to this rank that origins have completed.
    pub const COMPLETIONS: Self = Self(80);

    /// The most threads of a rank that are in the queues of the window's locks at once.
    pub const LOCK_ENTRIES: usize = 256;

    /// The word's offset in its block, in bytes.
    pub fn offset(self) -> u64 {
        8 * self.0 as u64
    }

    /// The tail of one of the queues for this rank's lock.
    pub fn lock_tail(queue: usize) -> Self {
        Self(1 + queue)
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

    /// A thread's entry in the queue for any rank's lock.
    pub fn lock_entry(index: usize) -> Self {
        Self(160 + index)
    }

    /// The spinlock of a stripe of this rank's memory. Each has a cache line.
    #[inline(always)]
    pub fn spinlock(stripe: usize) -> Self {
        Self(Self::lock_entry(Self::LOCK_ENTRIES).0 + 8 * stripe)
    }

    /// The number of exposure epochs that `rank` has posted for this rank.
    pub fn posts(rank: usize) -> Self {
        Self(Self::spinlock(Stripes::COUNT).0.next_multiple_of(16) + rank)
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
    Swap(u64),
    /// Writes the second value if the word holds the first.
    CompareSwap(u64, u64),
}

impl WordUpdate {
    /// Updates `word`, and returns its old value (0 for a store). A read only acquires, a store
    /// only releases, and the others do both.
    #[inline(always)]
    pub fn apply(self, word: &AtomicU64) -> u64 {
        // These pair with each other, and with the acquiring loads in `window::sync`.
        match self {
            Self::Add(0) => word.load(Acquire),
            Self::Add(value) => word.fetch_add(value, AcqRel),
            Self::Swap(value) => word.swap(value, AcqRel),
            Self::CompareSwap(expected, value) => word
                .compare_exchange(expected, value, AcqRel, Acquire)
                .unwrap_or_else(|found| found),
            Self::Store(value) => {
                word.store(value, Release);
                0
            }
        }
    }
}

impl From<WordUpdate> for Atomic {
    fn from(update: WordUpdate) -> Self {
        match update {
            WordUpdate::Add(value) => Self::Update(Update::Add(value)),
            WordUpdate::Store(value) => Self::Store(value),
            WordUpdate::Swap(value) => Self::Swap(value),
            WordUpdate::CompareSwap(expected, value) => {
                Self::Update(Update::CompareSwap(expected, value))
            }
        }
    }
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

    /// Runs an accumulate's `work` under the spinlocks of `stripes`. `work` must be brief, and must
    /// not wait for another thread or process.
    #[inline(always)]
    pub fn with_spinlocks<T>(self, stripes: Stripes, work: impl FnOnce() -> T) -> T {
        let mut tries = 0;
        stripes.locked(
            |stripe| self.word(ControlWord::spinlock(stripe)),
            || pause(&mut tries),
            work,
        )
    }
}
