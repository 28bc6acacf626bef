//! Sleeping until another PE has written something.
//!
//! Invariant: after a write followed by [`EventCount::notify`], no thread stays asleep on a
//! condition that the write made true. The sleeper marks the event count and then checks its
//! condition. The writer writes and then looks for the mark. A full fence on each side ensures that
//! at least one of the two sees the other.

use super::atomic::{Ordering, fence};
use super::futex::Futex;
use std::time::Duration;

/// The word's low bit, which says that a thread may be asleep. Adding 1 to a marked word clears the
/// bit, and counts a notification in the bits above.
const MARKED: u32 = 1;

/// Lets threads sleep until they are notified. Notifying makes no system call if no thread sleeps.
#[derive(Default)]
pub struct EventCount(Futex);

impl EventCount {
    /// Returns true at once if `ready()` is true. Otherwise sleeps until a [`Self::notify`], or for
    /// `limit` at most, and returns false.
    pub fn sleep_unless(&self, ready: impl FnOnce() -> bool, limit: Duration) -> bool {
        let marked = self.0.word.fetch_or(MARKED, Ordering::Relaxed) | MARKED;
        fence(Ordering::SeqCst); // Pairs with the fence in `notify`.
        let ready = ready();
        if !ready {
            self.0.wait(marked, limit);
        }
        ready
    }

    /// Wakes the sleepers, so that they check what this thread has written.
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
        // If the exchange fails, another `wake` has cleared the mark, and that call wakes the same
        // sleepers.
        let cleared = marked.wrapping_add(1);
        if self
            .0
            .word
            .compare_exchange(marked, cleared, Ordering::Relaxed, Ordering::Relaxed)
            .is_ok()
        {
            self.0.wake_all();
        }
    }
}
