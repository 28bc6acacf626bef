//! Keeps the checking of long runs of atomics cheap, by sampling them.
//!
//! Each access to a history takes several cache lines from other cores. So once a PE has issued
//! many atomics with no other synchronisation between them, its logical time stops advancing, and
//! only a sample of the atomics is recorded. The others access the history only if the thread's vector
//! clock or the word's history has changed. That can hide a race but never reports a false one.

use std::sync::atomic::{AtomicU64, Ordering::Acquire};

/// The number of consecutive atomics that are all recorded before sampling starts.
const SAMPLING_THRESHOLD: u64 = 4096;
/// While sampling, one atomic in this many is recorded.
const SAMPLING_PERIOD: u64 = 251;

/// One PE's sampling state. A `word` here is an index among the sync words of all PEs' histories.
pub struct AtomicSampler {
    atomics: u64,
    /// Incremented whenever the vector clock of one of this PE's threads changes.
    clock_version: u64,
    /// By word: the `clock_version`, the thread and the context of this PE's last atomic on it.
    last_announced: Vec<u64>,
    /// By word: the count of its announcements when this PE last read it, and the thread that did.
    seen: Vec<u64>,
}

impl AtomicSampler {
    pub fn new(words: usize) -> Self {
        Self { atomics: 0, clock_version: 1, last_announced: vec![0; words], seen: vec![0; words] }
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.atomics > SAMPLING_THRESHOLD
    }

    /// Ends the run of atomics, at a fence, a quiet, a wait or a collective call.
    pub fn end(&mut self) {
        self.atomics = 0;
    }

    /// Notes that a thread's clock has changed.
    #[inline]
    pub fn clock_changed(&mut self) {
        self.clock_version += 1;
    }

    /// Counts an atomic on `word`, and returns whether recording it can be skipped.
    #[inline]
    pub fn skips(&mut self, word: usize, thread: u16, context: u16) -> bool {
        self.atomics += 1;
        // The thread's logical time advances with each atomic, for the last time just before the first
        // sampled one.
        if self.atomics <= SAMPLING_THRESHOLD + 1 {
            self.clock_changed();
        }
        let state = self.clock_version << 24 | u64::from(thread) << 8 | u64::from(context);
        std::mem::replace(&mut self.last_announced[word], state) == state
            && !self.atomics.is_multiple_of(SAMPLING_PERIOD)
    }

    /// Whether `word`'s history may have changed since this thread last asked.
    #[inline]
    pub fn has_changed(&mut self, word: usize, thread: u16, announcements: &AtomicU64) -> bool {
        // Pairs with the addition in `Histories::record`.
        let state = announcements.load(Acquire) << 16 | u64::from(thread);
        std::mem::replace(&mut self.seen[word], state) != state
    }
}
