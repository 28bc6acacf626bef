//! The algorithms that synchronise a window's ranks, as functions of control words and a waiter.
//! The window and the loom models both call them.

use super::control::{ControlWord, WordUpdate};
use crate::error::Result;
use crate::progress::waiter::{Awaited, Wait};
use crate::sync::atomic::{AtomicU64, Ordering::*};
use crate::team::counters::disseminate;
use std::collections::BTreeMap;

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
    starts: BTreeMap<usize, u64>,
    /// The origins of all exposure epochs that this rank has posted.
    completions: u64,
}

impl EpochCounts {
    /// Tells the `origins` that they may access this rank, which is `rank`.
    pub fn post(&mut self, rank: usize, origins: &[usize], increment: impl Fn(usize, ControlWord)) {
        self.completions += origins.len() as u64;
        origins.iter().for_each(|&origin| increment(origin, ControlWord::posts(rank)));
    }

    /// Counts an access epoch to `target`. The wait is for its post.
    pub fn start(&mut self, target: usize) -> (ControlWord, u64) {
        let starts = self.starts.entry(target).or_default();
        *starts += 1;
        (ControlWord::posts(target), *starts)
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
