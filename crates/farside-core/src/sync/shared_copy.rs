//! A shared copy: one large copy, cut into pieces so that other PEs can help with it. The owner
//! takes pieces from the front, and helpers take them from the back.
//!
//! Invariant: each piece is taken once, and the description does not change until helpers have
//! reported every piece that they took. So a helper must read the description after it has taken a
//! piece, never before.

use super::atomic::{AtomicU32, AtomicU64, Ordering::*};

/// What to copy, in an encoding that the owner and its helpers agree on.
pub type CopyDescription = [u64; 4];

/// A slot for one shared copy at a time. The slot has its own pair of cache lines, since helpers
/// poll it.
#[derive(Default)]
#[repr(C, align(128))]
pub struct SharedCopy {
    /// The range of pieces that nobody has taken: its start in the low 32 bits, and its end in the
    /// high 32 bits.
    left: AtomicU64,
    description: [AtomicU64; 4],
    /// How many pieces helpers have reported.
    reported: AtomicU32,
    /// 1 if a helper could not do its piece.
    has_failed: AtomicU32,
    /// 1 while an owner is using the slot.
    is_owned: AtomicU32,
}

/// Adding this to `left` adds 1 to the end of the range.
const END: u64 = 1 << 32;

fn has_pieces(left: u64) -> bool {
    left % END < left / END
}

impl SharedCopy {
    /// Copies all the `pieces`, each by calling `work` or by leaving it to a helper, and returns
    /// true when all are done. While it waits for a helper, the owner polls `is_helper_there`. If
    /// that gives false, or a helper fails, the owner redoes the helpers' pieces.
    ///
    /// Returns false without copying anything if the slot is in use.
    pub fn run(
        &self,
        description: CopyDescription,
        pieces: u32,
        mut work: impl FnMut(u32),
        mut is_helper_there: impl FnMut() -> bool,
    ) -> bool {
        // Pairs with the store that ends the previous shared copy.
        if self.is_owned.compare_exchange(0, 1, Acquire, Relaxed).is_err() {
            return false;
        }
        for (word, value) in self.description.iter().zip(description) {
            word.store(value, Relaxed);
        }
        self.reported.store(0, Relaxed);
        self.has_failed.store(0, Relaxed);
        self.left.store(u64::from(pieces) * END, Release); // Pairs with the update in `help`.
        let mut own = 0;
        while self
            .left
            .fetch_update(Relaxed, Relaxed, |left| has_pieces(left).then(|| left + 1))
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

    /// Whether a piece may be left for a helper to take.
    #[inline]
    pub fn is_open(&self) -> bool {
        has_pieces(self.left.load(Relaxed))
    }

    /// Takes one piece and passes it to `work`. Returns false if no piece was left. If `work` gives
    /// `None`, the owner copies the piece instead.
    pub fn help(&self, work: impl FnOnce(CopyDescription, u32) -> Option<()>) -> bool {
        let take = |left| has_pieces(left).then(|| left - END);
        let Ok(left) = self.left.fetch_update(Acquire, Relaxed, take) else { return false };
        let description = self.description.each_ref().map(|word| word.load(Relaxed));
        if work(description, (left / END - 1) as u32).is_none() {
            self.has_failed.store(1, Relaxed);
        }
        self.reported.fetch_add(1, Release);
        true
    }
}
