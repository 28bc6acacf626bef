//! An shared copy: one job in pieces, which its owner does from the front and any helper from the back.
//!
//! Invariant: each piece is taken once, and the description stays as it is until every piece that a
//! helper has taken is reported. So a helper reads the description after it has a piece, never before.

use super::atomic::{AtomicU32, AtomicU64, Ordering::*};

/// What the job is, in terms that the owner and its helpers share.
pub type Description = [u64; 4];

/// A place for one shared copy at a time. It has its own pair of cache lines, since helpers poll it.
#[derive(Default)]
#[repr(C, align(128))]
pub struct SharedCopy {
    /// The pieces that nobody has taken: the first in the low half, and the end in the high half.
    left: AtomicU64,
    description: [AtomicU64; 4],
    /// How many pieces helpers have reported.
    reported: AtomicU32,
    /// 1 if a helper could not do its piece.
    has_failed: AtomicU32,
    /// 1 while it has an owner.
    is_owned: AtomicU32,
}

const END: u64 = 1 << 32;

fn is_any(left: u64) -> bool {
    left % END < left / END
}

impl SharedCopy {
    /// Has `work` or a helper do each of the `pieces`, and returns when all are done. While a helper is
    /// at one, it calls `is_helper_there`. It does nothing and returns false if the place is in use.
    pub fn run(
        &self,
        description: Description,
        pieces: u32,
        mut work: impl FnMut(u32),
        mut is_helper_there: impl FnMut() -> bool,
    ) -> bool {
        // Pairs with the store that ends the previous shared copy.
        if self.is_owned.compare_exchange(0, 1, Acquire, Relaxed).is_err() {
            return false;
        }
        self.description
            .iter()
            .zip(description)
            .for_each(|(word, value)| word.store(value, Relaxed));
        self.reported.store(0, Relaxed);
        self.has_failed.store(0, Relaxed);
        self.left.store(u64::from(pieces) * END, Release); // Pairs with the update in `help`.
        let mut own = 0;
        while self
            .left
            .fetch_update(Relaxed, Relaxed, |left| is_any(left).then(|| left + 1))
            .is_ok()
        {
            work(own);
            own += 1;
        }
        // Pairs with the report in `help`.
        let is_reported = || self.reported.load(Acquire) == pieces - own;
        while !is_reported() && is_helper_there() {}
        if !is_reported() || self.has_failed.load(Relaxed) == 1 {
            (own..pieces).for_each(work);
        }
        self.is_owned.store(0, Release);
        true
    }

    /// Whether a piece may be left.
    #[inline]
    pub fn is_open(&self) -> bool {
        is_any(self.left.load(Relaxed))
    }

    /// Has `work` do a piece, and returns whether one was left. If `work` gives `None`, the owner does it.
    pub fn help(&self, work: impl FnOnce(Description, u32) -> Option<()>) -> bool {
        let take = |left| is_any(left).then(|| left - END);
        let Ok(left) = self.left.fetch_update(Acquire, Relaxed, take) else { return false };
        let description = self.description.each_ref().map(|word| word.load(Relaxed));
        if work(description, (left / END - 1) as u32).is_none() {
            self.has_failed.store(1, Relaxed);
        }
        self.reported.fetch_add(1, Release);
        true
    }
}
