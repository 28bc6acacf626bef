//! The spinlocks that make accumulates atomic. Each guards a *stripe* of a rank's memory: every
//! [`Stripes::COUNT`]th piece of 4 KiB, by its address in that rank's process.
//!
//! Invariant: every accumulate, by any process or thread, holds the spinlocks of all the bytes that it
//! touches. So accumulates of any type and length are atomic with respect to each other. Spinlocks are
//! taken in ascending order, so they cannot deadlock.

use crate::kernel::layout::Run;
use crate::sync::atomic::{AtomicU64, Ordering::*};

/// The bytes in one piece of a stripe.
const PIECE: usize = 4096;

/// A set of stripes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stripes(u128);

impl Stripes {
    /// It is a prime, so that parts of a window that lie a power of two apart are in different stripes.
    pub const COUNT: usize = 127;
    const ALL: u128 = (1 << Self::COUNT) - 1;

    /// The stripes of the `len` bytes at `address`.
    #[inline(always)]
    pub fn of(address: usize, len: usize) -> Self {
        let (first, pieces) =
            (address / PIECE % Self::COUNT, (address % PIECE + len).div_ceil(PIECE));
        if pieces == 1 {
            return Self(1 << first);
        }
        let run = (1u128 << pieces.min(Self::COUNT)) - 1;
        Self((run << first | run >> (Self::COUNT - first)) & Self::ALL)
    }

    /// The stripes of all these bytes.
    pub fn of_runs(runs: &[Run]) -> Self {
        let of_block = |(start, len): (isize, usize)| Self::of(start as usize, len).0;
        let of_run = |run: &Run| match run.hull() {
            Some(hull) if run.stride.unsigned_abs() <= PIECE => of_block((hull.start, hull.len())),
            _ => run.blocks().map(of_block).fold(0, |all, block| all | block),
        };
        Self(runs.iter().map(of_run).fold(0, |all, run| all | run))
    }

    #[inline(always)]
    fn for_each(mut self, mut visit: impl FnMut(usize)) {
        while self.0 != 0 {
            visit(self.0.trailing_zeros() as usize);
            self.0 &= self.0 - 1;
        }
    }

    /// Runs `work` while holding each stripe's `spinlock`. It calls `pause` whenever it finds one taken.
    #[inline(always)]
    pub fn locked<'a, T>(
        self,
        spinlock: impl Fn(usize) -> &'a AtomicU64,
        mut pause: impl FnMut(),
        work: impl FnOnce() -> T,
    ) -> T {
        self.for_each(|stripe| {
            while spinlock(stripe).compare_exchange(0, 1, Acquire, Relaxed).is_err() {
                while spinlock(stripe).load(Relaxed) != 0 {
                    pause();
                }
            }
        });
        let outcome = work();
        self.for_each(|stripe| spinlock(stripe).store(0, Release)); // Pairs with the exchange above.
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_have_the_stripes_of_their_bytes_and_no_others() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..2000 {
            let run = Run {
                start: random.isize(1 << 30..1 << 40),
                block: 1 + random.usize(..1 << 20) / (1 << random.u32(..20)),
                count: random.usize(1..20),
                stride: random.isize(-20_000..20_000),
            };
            let pieces = |(start, len): (isize, usize)| {
                start as usize / PIECE..=(start as usize + len - 1) / PIECE
            };
            let bits = run.blocks().flat_map(pieces).map(|piece| 1 << (piece % Stripes::COUNT));
            assert_eq!(Stripes::of_runs(&[run]), Stripes(bits.fold(0, |all, bit| all | bit)));
        }
    }

    #[test]
    fn parts_that_lie_a_power_of_two_apart_share_no_spinlock() {
        for shift in 12..40 {
            let parts = (0..Stripes::COUNT).map(|part| Stripes::of(part << shift, 8).0);
            assert_eq!(parts.fold(0, |all, part| all | part), Stripes::ALL);
        }
    }
}
