//! Notification counters.
//!
//! Invariant: a counter grows only after the transfer that it counts is done at its rank, and only that
//! rank resets it.

use super::control::{Change, Word, most_counters};
use super::group::WindowGroup;
use super::handle::Window;
use super::sync::read_counter;
use crate::error::{Fault, Result};
use std::sync::atomic::Ordering::*;

impl Window {
    /// Does a transfer that is no more than a `copy`, if it is one, and then adds 1 to a counter of `rank`.
    #[inline(always)]
    pub fn notify_directly(
        &self,
        rank: usize,
        index: usize,
        copy: impl FnOnce() -> Option<()>,
    ) -> Option<()> {
        let counter = self.group.known_counter(rank, index)?;
        let on_node = self.group.targets[rank].on_node.as_ref()?;
        copy().map(|()| _ = Change::Add(1).apply(on_node.control.word(counter)))
    }

    /// Gives this rank `count` notification counters, all at 0. All ranks call it together.
    pub fn set_counters(&self, count: usize) -> Result<()> {
        self.must_be_original()?;
        self.complete_all(None).and(self.group.set_counters(count))
    }

    /// The counters that `rank` has.
    pub fn counters(&self, rank: usize) -> Result<usize> {
        self.group.counters(rank)
    }

    /// A counter of this rank. If it `resets`, the counter goes back to 0 in the same step.
    pub fn notifications(&self, index: usize, resets: bool) -> Result<u64> {
        let counter = self.group.exposure.control.word(self.group.counter(self.rank(), index)?);
        self.poll();
        Ok(read_counter(counter, resets))
    }

    /// Waits until it is at least `threshold`, and returns it.
    pub fn await_notifications(&self, index: usize, threshold: u64) -> Result<u64> {
        self.group.await_word(self.group.counter(self.rank(), index)?, threshold)
    }
}

impl WindowGroup {
    /// Gives this rank `count` notification counters at 0. It is a barrier, even if `count` is refused.
    fn set_counters(&self, count: usize) -> Result<()> {
        let (size, control) = (self.targets.len(), self.exposure.control);
        self.barrier()?;
        let fits = count <= most_counters(size);
        let kept = if fits { count } else { 0 };
        (0..kept).for_each(|index| control.word(Word::counter(index, size)).store(0, Relaxed));
        control.word(Word::COUNTERS).store(kept as u64, Relaxed);
        self.counters.iter().for_each(|known| known.store(0, Relaxed));
        self.barrier()?;
        let limit = most_counters(size);
        fits.then_some(()).ok_or_else(|| {
            Fault::Argument.of(format_args!(
                "a rank has 0 to {limit} notification counters, not {}",
                count as isize
            ))
        })
    }

    /// The notification counters that `rank` has.
    #[inline]
    fn counters(&self, rank: usize) -> Result<usize> {
        let target = self.target(rank)?;
        if self.counters[rank].load(Relaxed) == 0 {
            self.counters[rank]
                .store(1 + target.fetch_add(self.origin(), Word::COUNTERS, 0) as usize, Relaxed);
        }
        Ok(self.counters[rank].load(Relaxed).saturating_sub(1))
    }

    /// The word of one of them, if it is known to exist.
    #[inline(always)]
    fn known_counter(&self, rank: usize, index: usize) -> Option<Word> {
        let count = self.counters.get(rank)?.load(Relaxed).saturating_sub(1);
        (index < count).then(|| Word::counter(index, self.targets.len()))
    }

    /// The word of one of them.
    #[inline]
    pub fn counter(&self, rank: usize, index: usize) -> Result<Word> {
        match self.counters(rank)? {
            count if index < count => Ok(Word::counter(index, self.targets.len())),
            count => Err(Fault::Argument.of(format_args!(
                "rank {rank} has {count} notification counters, so none is number {}",
                index as isize
            ))),
        }
    }
}
