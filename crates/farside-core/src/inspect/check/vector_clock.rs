//! Vector clocks, and records of which thread has learnt that which operations are complete.
//!
//! The records have a fixed size. A fact that does not fit is treated as known to all threads, which
//! can hide a race but never reports a false one.

use crate::inspect::shared_mutex::Contents;
use bytemuck::{Pod, Zeroable};

/// A vector clock: for each thread of the job, the latest of its logical times that is known to have passed. Each PE has
/// the same number of *slots* for its threads, and slot `s` of PE `p` has the index `s * pes + p`. A clock ends with the last slot
/// that it knows of, so a job without threads pays nothing for them.
pub type Clock = [u64];

/// The size of a job's clocks.
#[derive(Clone, Copy)]
pub struct Dimensions {
    pub pes: usize,
    pub slots: usize,
}

impl Dimensions {
    pub fn of(pes: usize) -> Self {
        Self { pes, slots: (2048 / pes).clamp(2, 32) }
    }

    /// The length of the longest clock.
    pub fn threads(self) -> usize {
        self.pes * self.slots
    }
}

/// Whether a thread with this clock knows that `thread` has reached `time`.
#[inline]
pub fn knows(clock: &Clock, thread: u16, time: u64) -> bool {
    clock.get(usize::from(thread)).is_some_and(|&known| known >= time)
}

#[inline]
fn take_maxima(clock: &mut Clock, other: &Clock) {
    clock.iter_mut().zip(other).for_each(|(own, &other)| *own = other.max(*own));
}

/// Merges `other` into `clock`.
#[inline]
pub fn join(clock: &mut Vec<u64>, other: &Clock) {
    if clock.len() < other.len() {
        clock.resize(other.len(), 0);
    }
    take_maxima(clock, other);
}

/// An array of clocks in shared memory. It is laid out by slot, so that unused slots take no pages.
pub struct SharedClocks<'a> {
    pes: usize,
    /// The slots that each clock has.
    lens: &'a mut [u64],
    times: &'a mut [u64],
}

impl<'a> SharedClocks<'a> {
    /// The bytes that `count` clocks take.
    pub fn bytes(count: usize, dimensions: Dimensions) -> usize {
        8 * count * (1 + dimensions.threads())
    }

    #[inline]
    pub fn take(contents: &mut Contents<'a>, count: usize, dimensions: Dimensions) -> Self {
        let lens = contents.take(count);
        Self { pes: dimensions.pes, lens, times: contents.take(count * dimensions.threads()) }
    }

    #[inline]
    fn slot(&mut self, index: usize, slot: usize) -> &mut Clock {
        &mut self.times[(slot * self.lens.len() + index) * self.pes..][..self.pes]
    }

    /// Merges `clock` into the clock at `index`.
    #[inline]
    pub fn release(&mut self, index: usize, clock: &Clock) {
        let mut slots = 0;
        for times in clock.chunks(self.pes) {
            take_maxima(self.slot(index, slots), times);
            slots += 1;
        }
        if self.lens[index] < slots as u64 {
            self.lens[index] = slots as u64;
        }
    }

    /// Merges the clock at `index` into `clock`.
    #[inline]
    pub fn acquire(&mut self, index: usize, clock: &mut Vec<u64>) {
        let (slots, pes) = (self.lens[index] as usize, self.pes);
        if clock.len() < slots * pes {
            clock.resize(slots * pes, 0);
        }
        (0..slots).for_each(|slot| take_maxima(&mut clock[slot * pes..], self.slot(index, slot)));
    }
}

/// Records that, at some logical time, a thread knew that all operations with marks below `below` were
/// complete. A mark is a position in a sequence, such as an operation's number or a count of writes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Fact {
    below: u64,
    /// `time << 16 | thread`.
    stamp: u64,
}

impl Fact {
    #[inline]
    fn is_known(&self, clock: &Clock) -> bool {
        knows(clock, self.stamp as u16, self.stamp >> 16)
    }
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
    /// Records that `thread`, whose vector clock is `clock`, now knows that the marks below `below` are
    /// complete.
    #[inline]
    pub fn learn(&mut self, below: u64, thread: u16, clock: &Clock) {
        let stamp = clock[usize::from(thread)] << 16 | u64::from(thread);
        let is_known = |fact: &Fact| fact.stamp as u16 == thread && fact.below >= below;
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

    /// Treats the completion of the marks below `below` as known to all threads.
    pub fn assume_known(&mut self, below: u64) {
        self.floor = self.floor.max(below);
    }

    /// Whether a thread with this clock knows that the operations of `mark` are complete.
    #[inline]
    pub fn prove(&self, mark: u64, clock: &Clock) -> bool {
        mark < self.floor || self.ring.iter().any(|fact| mark < fact.below && fact.is_known(clock))
    }

    /// The first mark that such a thread does not know to be complete.
    #[inline]
    pub fn known_below(&self, clock: &Clock) -> u64 {
        let facts = self.ring[..FACTS.min(self.learnt as usize)].iter();
        facts
            .filter(|fact| fact.is_known(clock))
            .fold(self.floor, |most, fact| most.max(fact.below))
    }
}
