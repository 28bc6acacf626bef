//! The control block: the words that synchronise one rank's side of one window. It is in the pool.
//!
//! Invariant: every accumulate on that rank's memory, by whichever process or thread, holds this block's
//! latch. So accumulates of any type and length are atomic with each other.

use crate::kernel::bytes::{Bytes, Write};
use crate::progress::waiter::pause;
use std::sync::atomic::{AtomicU64, Ordering::*};

/// The index of a word. Each group starts on a pair of cache lines of its own.
#[derive(Clone, Copy)]
pub struct Word(pub usize);

impl Word {
    /// The locks that have been asked for, and those that have been given up.
    pub const REQUESTS: Self = Self(0);
    pub const RELEASES: Self = Self(1);
    const LATCH: Self = Self(16);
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

/// A control block that is mapped here.
#[derive(Clone, Copy)]
pub struct Control(&'static [AtomicU64]);

impl Control {
    /// The bytes in one, in a window of `size` ranks.
    pub fn len(size: usize) -> usize {
        8 * Word::counter(most_counters(size), size).0
    }

    pub fn new(block: Bytes<'static, Write>) -> Self {
        Self(block.words())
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

    /// Changes a word after this thread's earlier accesses, and before its later ones.
    #[inline(always)]
    pub fn change(self, word: Word, change: Change) -> u64 {
        // Each pairs with the acquiring loads of waits, and with the same changes.
        match change {
            Change::Add(0) => self.word(word).load(Acquire),
            Change::Add(value) => self.word(word).fetch_add(value, AcqRel),
            Change::Store(value) => (self.word(word).store(value, Release), 0).1,
        }
    }

    /// Runs `work`, which is brief and waits for nobody, under the latch.
    #[inline(always)]
    pub fn latched<T>(self, work: impl FnOnce() -> T) -> T {
        let (latch, mut tries) = (self.word(Word::LATCH), 0);
        while latch.swap(1, Acquire) != 0 {
            while latch.load(Relaxed) != 0 {
                pause(&mut tries);
            }
        }
        let outcome = work();
        latch.store(0, Release); // Pairs with the swap above.
        outcome
    }
}
