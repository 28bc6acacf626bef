//! Keeps the checking of long runs of atomics cheap, by sampling them.
//!
//! Each access to a history takes several cache lines from other cores. So once a PE has issued
//! many atomics with no other synchronisation between them, its logical time stops advancing, and
//! only a sample of the atomics is recorded. The others access the history only if the PE's vector
//! clock or the word's history has changed. That can hide a race but never reports a false one.

use crate::error::{Result, cannot};
use crate::os::file::SharedFile;
use crate::os::mapping::{Alignment, SharedArray};
use std::sync::atomic::{AtomicU64, Ordering::Acquire, Ordering::Release, fence};

/// The number of consecutive atomics that are all recorded before sampling starts.
const SAMPLING_THRESHOLD: u64 = 4096;
/// While sampling, one atomic in this many is recorded.
const SAMPLING_PERIOD: u64 = 251;

/// One PE's sampling state. A `word` here is an index among the sync words of all PEs' histories.
pub struct AtomicSampler {
    atomics: u64,
    /// Incremented whenever this PE's vector clock changes.
    clock_version: u64,
    /// By word: the `clock_version` and the context of this PE's last atomic on it.
    last_announced: Vec<(u64, usize)>,
    /// By word: the value of `announcements` when this PE last read it.
    seen: Vec<u64>,
    /// By word, shared between PEs: the number of writes recorded in its history.
    announcements: SharedArray<AtomicU64>,
}

impl AtomicSampler {
    pub fn new(file: &SharedFile, words: usize) -> Result<Self> {
        let section = file.map_section(8 * words, Alignment::ANY);
        let announcements = section.map_err(cannot("map the checker's memory"))?.0.into();
        Ok(Self {
            atomics: 0,
            clock_version: 1,
            last_announced: vec![(0, 0); words],
            seen: vec![0; words],
            announcements,
        })
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.atomics > SAMPLING_THRESHOLD
    }

    /// Ends the run of atomics, at a fence, a quiet, a wait or a collective call.
    pub fn end(&mut self) {
        self.atomics = 0;
    }

    /// Notes that this PE's clock has changed.
    #[inline]
    pub fn clock_changed(&mut self) {
        self.clock_version += 1;
    }

    /// Counts an atomic on `word`, and returns whether recording it can be skipped.
    #[inline]
    pub fn skips(&mut self, word: usize, context: usize) -> bool {
        self.atomics += 1;
        // This PE's logical time advances with each atomic, for the last time just before the first
        // sampled one.
        if self.atomics <= SAMPLING_THRESHOLD + 1 {
            self.clock_changed();
        }
        let is_announced =
            std::mem::replace(&mut self.last_announced[word], (self.clock_version, context))
                == (self.clock_version, context);
        is_announced && !self.atomics.is_multiple_of(SAMPLING_PERIOD)
    }

    /// Called after a write has been recorded in a history, and before the write itself, which a
    /// peer may see. `word` is given if atomics write it.
    #[inline]
    pub fn announced(&self, word: Option<usize>) {
        if let Some(word) = word {
            self.announcements[word].fetch_add(1, Release);
        }
        fence(Release); // Pairs with the acquiring read of that write.
    }

    /// Whether `word`'s history may have changed since the last call for that word.
    #[inline]
    pub fn has_changed(&mut self, word: usize) -> bool {
        let count = self.announcements[word].load(Acquire); // Pairs with the addition above.
        std::mem::replace(&mut self.seen[word], count) != count
    }
}
