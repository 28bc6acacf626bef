//! The control block: the words that synchronise one rank's side of one window. It is in the pool.
//!
//! Invariant: every accumulate on that rank's memory, by whichever process or thread, holds this block's
//! latch. So accumulates of any type and length are atomic with each other.

use crate::kernel::bytes::{Bytes, Write};
use crate::progress::waiter::pause;
use crate::sync::atomic::{AtomicU64, Ordering::*};

/// The index of a word. Each group starts on a pair of cache lines of its own.
#[derive(Clone, Copy)]
pub struct Word(pub usize);

impl Word {
    /// The locks that have been asked for, and those that have been given up.
    pub const REQUESTS: Self = Self(0);
    pub const RELEASES: Self = Self(1);
    pub const LATCH: Self = Self(16);
    /// The tree of attached regions, and a count that is odd while it changes.
    pub const ROOT: Self = Self(32);
    pub const VERSION: Self = Self(33);
    /// The notification counters that are in use.
    pub const COUNTERS: Self = Self(34);
    /// The access epochs that have been completed at this rank.
    pub const COMPLETIONS: Self = Self(80);

    /// Where the word is in its block.
    pub fn offset(self) -> u64 {
        8 * self.0 as u64
    }

    /// The place of a segment of entries.
    pub fn segment(number: usize) -> Self {
        Self(40 + number)
    }

    /// The barriers that have reached this round.
    pub fn round(number: usize) -> Self {
        Self(96 + number)
    }

    /// The same for the barrier that frees the window, which must meet no other.
    pub fn last_round(number: usize) -> Self {
        Self(128 + number)
    }

    /// The exposure epochs that `rank` has posted for this rank.
    pub fn posts(rank: usize) -> Self {
        Self(160 + rank)
    }

    /// A notification counter, in a window of `size` ranks.
    pub fn counter(index: usize, size: usize) -> Self {
        Self(Self::posts(size).0.next_multiple_of(16) + index)
    }
}

/// The notification counters that a rank may have, in a window of `size`.
pub fn most_counters(size: usize) -> usize {
    size.max(1024)
}

/// What is done to a word.
#[derive(Clone, Copy)]
pub enum Change {
    /// It grows by this, perhaps 0. What it held is of use only then.
    Add(u64),
    Store(u64),
}

impl Change {
    /// Updates `word`, after this thread's earlier accesses and before its later ones.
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

/// A control block that is mapped here.
#[derive(Clone, Copy)]
pub struct Control(&'static [AtomicU64]);

impl Control {
    /// The bytes in one, in a window of `size` ranks.
    pub fn len(size: usize) -> usize {
        8 * Word::counter(most_counters(size), size).0
    }

    pub fn new(block: Bytes<'static, Write>) -> Self {
        Self(words(block))
    }

    #[inline(always)]
    pub fn word(self, Word(index): Word) -> &'static AtomicU64 {
        &self.0[index]
    }

    /// Its bytes.
    pub fn block(self) -> Bytes<'static, Write> {
        // SAFETY: they are atomics, which allow any access.
        unsafe { Bytes::new(self.0.as_ptr().cast(), size_of_val(self.0)) }
    }

    /// Runs `work`, which is brief and waits for nobody, under the latch.
    #[inline(always)]
    pub fn latched<T>(self, work: impl FnOnce() -> T) -> T {
        let mut tries = 0;
        with_spinlock(self.word(Word::LATCH), || pause(&mut tries), work)
    }
}
