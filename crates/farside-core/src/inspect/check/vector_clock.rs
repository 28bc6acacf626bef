//! What PEs know of each other: vector clocks, and who has learnt that which operations are complete.
//!
//! Room is fixed. Whatever does not fit is taken as known to all, which can hide a race but never
//! makes one up.

use bytemuck::{Pod, Zeroable};

/// For each PE, the latest of its times that is known to be past.
pub type Clock = [u64];

/// Adds what `other` knows.
#[inline]
pub fn join(clock: &mut Clock, other: &Clock) {
    clock.iter_mut().zip(other).for_each(|(own, &other)| *own = other.max(*own));
}

/// At its `time`, `pe` knew that the operations with marks below `below` were complete.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Fact {
    below: u64,
    /// The time, above the PE's 16 bits.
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
    /// Notes that `pe`, whose clock this is, now knows the marks below `below` to be complete.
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
        self.concede(oldest.below);
        self.learnt += 1;
    }

    /// Takes the marks below `below` as known to all.
    pub fn concede(&mut self, below: u64) {
        self.floor = self.floor.max(below);
    }

    /// Whether a PE with this clock knows that the operations of `mark` are complete.
    #[inline]
    pub fn prove(&self, mark: u64, clock: &Clock) -> bool {
        let has_heard = |fact: &Fact| clock[fact.stamp as u16 as usize] >= fact.stamp >> 16;
        mark < self.floor || self.ring.iter().any(|fact| mark < fact.below && has_heard(fact))
    }
}
