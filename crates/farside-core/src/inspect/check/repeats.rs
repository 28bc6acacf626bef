//! Keeping a flood of atomics cheap.
//!
//! Each look at a history takes several cache lines from other cores. So once a PE has made many atomics
//! with no other synchronisation between them, its time stands still, and only a sample of them is
//! recorded. The rest touch the history only if they have something new to tell or to learn. That can
//! hide a race but never makes one up.

use crate::error::{Result, cannot};
use crate::os::file::SharedFile;
use crate::os::mapping::{Alignment, SharedArray};
use std::sync::atomic::{AtomicU64, Ordering::Acquire, Ordering::Release, fence};

/// The atomics in a row that are all recorded.
const CALM: u64 = 4096;
/// After those, one in this many is.
const SAMPLE: u64 = 251;

/// One PE's state. A word is named by its place among the words of all histories.
pub struct Repeats {
    atomics: u64,
    /// It changes whenever this PE has something new to tell.
    news: u64,
    /// By word: what this PE last told it, and its count of announcements when this PE last looked.
    told: Vec<(u64, usize)>,
    seen: Vec<u64>,
    announcements: SharedArray<AtomicU64>,
}

impl Repeats {
    pub fn new(file: &SharedFile, words: usize) -> Result<Self> {
        let section = file.map_section(8 * words, Alignment::ANY);
        let announcements = section.map_err(cannot("map the checker's memory"))?.0.into();
        Ok(Self {
            atomics: 0,
            news: 1,
            told: vec![(0, 0); words],
            seen: vec![0; words],
            announcements,
        })
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.atomics > CALM
    }

    /// Notes a fence, a quiet, a wait or a collective call.
    pub fn end(&mut self) {
        self.atomics = 0;
    }

    /// Notes that this PE's clock has changed.
    #[inline]
    pub fn has_news(&mut self) {
        self.news += 1;
    }

    /// Counts an atomic on `word`, and returns whether its history can do without it.
    #[inline]
    pub fn skips(&mut self, word: usize, context: usize) -> bool {
        self.atomics += 1;
        // This PE's time last moved just before the flood's first atomic.
        if self.atomics <= CALM + 1 {
            self.has_news();
        }
        let is_told =
            std::mem::replace(&mut self.told[word], (self.news, context)) == (self.news, context);
        is_told && !self.atomics.is_multiple_of(SAMPLE)
    }

    /// Comes between an announcement and the write that a peer may see. `word` is given if atomics write it.
    #[inline]
    pub fn announced(&self, word: Option<usize>) {
        word.into_iter().for_each(|word| _ = self.announcements[word].fetch_add(1, Release));
        fence(Release); // Pairs with the acquiring read of that write.
    }

    /// Whether `word`'s history may have changed since this was last asked.
    #[inline]
    pub fn has_changed(&mut self, word: usize) -> bool {
        let count = self.announcements[word].load(Acquire); // Pairs with the addition above.
        std::mem::replace(&mut self.seen[word], count) != count
    }
}
