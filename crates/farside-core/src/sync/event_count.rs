//! Sleeping until another PE has written something.
//!
//! Invariant: after a write followed by [`EventCount::ring`], no thread stays asleep on a condition that
//! the write made true. The sleeper marks the event count and then checks; the writer writes and then
//! looks for the mark; a full fence on each side lets at least one see the other.

use super::atomic::{Ordering, fence};
use super::futex::Futex;
use std::time::Duration;

/// The word's low bit. Adding 1 clears it and counts a ring in the bits above.
const MARKED: u32 = 1;

/// Wakes the threads that sleep on it, and makes no system call when there are none.
#[derive(Default)]
pub struct EventCount(Futex);

impl EventCount {
    /// Returns true if `ready`; otherwise sleeps until a ring, for `limit` at most.
    pub fn sleep_unless(&self, ready: impl FnOnce() -> bool, limit: Duration) -> bool {
        let marked = self.0.word.fetch_or(MARKED, Ordering::Relaxed) | MARKED;
        fence(Ordering::SeqCst); // Pairs with the fence in `ring`.
        let ready = ready();
        if !ready {
            self.0.wait(marked, limit);
        }
        ready
    }

    /// Wakes whoever sleeps on what this thread has written.
    #[inline]
    pub fn notify(&self) {
        fence(Ordering::SeqCst); // Pairs with the fence in `sleep_unless`.
        let word = self.0.word.load(Ordering::Relaxed);
        if word & MARKED != 0 {
            self.wake(word);
        }
    }

    #[cold]
    fn wake(&self, marked: u32) {
        // Only another ring changes a marked word, and that one wakes the same sleepers.
        let rung = marked.wrapping_add(1);
        if self.0.word.compare_exchange(marked, rung, Ordering::Relaxed, Ordering::Relaxed).is_ok()
        {
            self.0.wake_all();
        }
    }
}
