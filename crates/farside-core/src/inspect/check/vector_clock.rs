//! Vector clocks, and records of which PE has learnt that which operations are complete.
//!
//! The records have a fixed size. A fact that does not fit is treated as known to all PEs, which
//! can hide a race but never reports a false one.

use bytemuck::{Pod, Zeroable};

/// A vector clock: for each PE, the latest of its logical times that is known to have passed.
pub type Clock = [u64];

/// Merges `other` into `clock`, by taking the maximum of each element.
#[inline]
pub fn join(clock: &mut Clock, other: &Clock) {
    clock.iter_mut().zip(other).for_each(|(own, &other)| *own = other.max(*own));
}

/// Records that, at some logical time, a PE knew that all operations with marks below `below` were
/// complete. A mark is a position in a sequence of operations, such as an epoch or a count of
/// writes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Fact {
    below: u64,
    /// `time << 16 | pe`.
    stamp: u64,
}

const FACTS: usize = 7;

/// The latest facts about one sequence of operations.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Facts {
    /// Marks below this count as known to all.
    floor: u64,
    learnt: u64,
    ring: [Fact; FACTS],
}

impl Facts {
    /// Records that `pe`, whose vector clock is `clock`, now knows that the marks below `below` are
    /// complete.
    #[inline]
    pub fn learn(&mut self, below: u64, pe: usize, clock: &Clock) {
        let stamp = clock[pe] << 16 | pe as u64;
        let is_known = |fact: &Fact| fact.stamp as u16 == pe as u16 && fact.below >= below;
        if below <= self.floor || self.ring.iter().any(is_known) {
            return;
        }
        if let Some(fact) = self.ring.iter_mut().find(|fact| fact.stamp == stamp) {
            fact.below = below;
            return;
        }
        let oldest =
            std::mem::replace(&mut self.ring[self.learnt as usize % FACTS], Fact { below, stamp });
        self.assume_known(oldest.below);
        self.learnt += 1;
    }

    /// Treats the completion of the marks below `below` as known to all PEs.
    pub fn assume_known(&mut self, below: u64) {
        self.floor = self.floor.max(below);
    }

    /// Whether a PE with this clock knows that the operations of `mark` are complete.
    #[inline]
    pub fn prove(&self, mark: u64, clock: &Clock) -> bool {
        let has_heard = |fact: &Fact| clock[fact.stamp as u16 as usize] >= fact.stamp >> 16;
        mark < self.floor || self.ring.iter().any(|fact| mark < fact.below && has_heard(fact))
    }
}
