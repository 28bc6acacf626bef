//! The algorithms that synchronise a window's ranks, as functions of control words and a waiter.
//! The window and the loom models both call them.
//!
//! A rank's lock is a fair reader-writer ticket lock (Mellor-Crummey and Scott). Invariant: one
//! word counts the locks that have been requested and another those that have been released, each
//! with the shared locks in its high half. An exclusive lock waits for all locks that were
//! requested before it, and a shared lock only for the exclusive ones among them.

use super::control::{ControlWord, WordUpdate};
use crate::error::Result;
use crate::progress::waiter::{Awaited, Wait};
use crate::sync::atomic::{AtomicU64, Ordering::*};
use crate::team::counters::disseminate;
use crate::transport::shm::complete_writes;

/// How a rank is locked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LockType {
    /// Other ranks may hold shared locks at the same time.
    Shared = 1,
    /// No other rank holds a lock at the same time.
    Exclusive,
    /// The program asserts that no lock conflicts (`MPI_MODE_NOCHECK`), so none is taken.
    Unchecked,
}

/// What a lock adds to each of the two lock words, indexed by [`LockType`]. Index 0 is no lock.
const LOCK_INCREMENTS: [u64; 4] = [0, 1 << 32, 1, 0];

/// Waits for a rank's lock. `fetch_add` adds to a word of that rank, and returns the old value.
#[inline(always)]
pub fn lock(
    lock: LockType,
    fetch_add: impl Fn(ControlWord, u64) -> u64,
    waiter: &impl Wait,
) -> Result<()> {
    if lock == LockType::Unchecked {
        return Ok(());
    }
    let before = fetch_add(ControlWord::REQUESTS, LOCK_INCREMENTS[lock as usize]);
    let mask = if lock == LockType::Exclusive { u64::MAX } else { u32::MAX.into() };
    waiter.until(Awaited::Anyone, || (fetch_add(ControlWord::RELEASES, 0) ^ before) & mask == 0)
}

/// Releases a rank's lock. `lock` is a [`LockType`], and `signal` updates a word of that rank.
#[inline(always)]
pub fn unlock(lock: u8, signal: impl FnOnce(ControlWord, WordUpdate) -> Result<()>) -> Result<()> {
    match LOCK_INCREMENTS[usize::from(lock) % 4] {
        0 => complete_writes(),
        increment => signal(ControlWord::RELEASES, WordUpdate::Add(increment))?,
    }
    Ok(())
}

/// Waits until a word of this rank is at least `threshold`, and returns its value.
#[inline(always)]
pub fn await_count(word: &AtomicU64, threshold: u64, waiter: &impl Wait) -> Result<u64> {
    let mut value = 0;
    waiter.until(Awaited::Anyone, || {
        value = word.load(Acquire); // Pairs with `WordUpdate::apply`.
        value >= threshold
    })?;
    Ok(value)
}

/// Reads a notification counter. If `resets`, it sets the counter to 0 in the same atomic step.
#[inline(always)]
pub fn read_counter(counter: &AtomicU64, resets: bool) -> u64 {
    // Both pair with `WordUpdate::apply`.
    if resets { counter.swap(0, AcqRel) } else { counter.load(Acquire) }
}

/// Returns once all `size` ranks have entered barrier number `count`, whose round `k` uses
/// `word(k)`. `signal` updates a word of a rank, and `own` finds a word of this rank.
#[inline(always)]
pub fn barrier<'a>(
    (rank, size): (usize, usize),
    (word, count): (fn(usize) -> ControlWord, u64),
    signal: impl Fn(usize, ControlWord, WordUpdate),
    own: impl Fn(ControlWord) -> &'a AtomicU64,
    waiter: &impl Wait,
) -> Result<()> {
    disseminate(
        rank,
        size,
        |round, to| signal(to, word(round), WordUpdate::Store(count)),
        |round, _| await_count(own(word(round)), count, waiter).map(drop),
    )
}

/// One rank's side of post/start/complete/wait. Peers only ever increment the words of its control
/// block, and this struct counts the values that they will reach.
///
/// In each method `increment(rank, word)` adds 1 to a word of a peer. The methods that precede a
/// wait return the word and the threshold for [`await_count`].
#[derive(Default)]
pub struct EpochCounts {
    /// By target: the access epochs that this rank has started.
    starts: Vec<u64>,
    /// The origins of all exposure epochs that this rank has posted.
    completions: u64,
}

impl EpochCounts {
    /// Tells the `origins` that they may access this rank, which is `rank`.
    pub fn post(&mut self, rank: usize, origins: &[usize], increment: impl Fn(usize, ControlWord)) {
        self.completions += origins.len() as u64;
        origins.iter().for_each(|&origin| increment(origin, ControlWord::posts(rank)));
    }

    /// Counts an access epoch to `target`, in a window of `size` ranks. The wait is for its post.
    pub fn start(&mut self, target: usize, size: usize) -> (ControlWord, u64) {
        self.starts.resize(size, 0);
        self.starts[target] += 1;
        (ControlWord::posts(target), self.starts[target])
    }

    /// Tells `target` that this rank's access epoch has ended.
    pub fn complete(target: usize, increment: impl Fn(usize, ControlWord)) {
        increment(target, ControlWord::COMPLETIONS);
    }

    /// The wait that ends an exposure epoch, once all its origins have completed.
    pub fn wait(&self) -> (ControlWord, u64) {
        (ControlWord::COMPLETIONS, self.completions)
    }
}
