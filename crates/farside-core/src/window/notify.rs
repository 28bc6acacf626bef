//! Notification counters.
//!
//! Invariant: a counter is incremented only after the transfer that it counts is complete at the
//! counter's rank, and only that rank resets the counter.

use super::control::{ControlWord, WordUpdate, max_counters};
use super::group::WindowGroup;
use super::handle::Window;
use super::sync::read_counter;
use crate::error::{Fault, Result};
use std::sync::atomic::Ordering::*;

impl Window {
    /// The fast path of a notified transfer: runs `copy`, and then adds 1 to counter `index` of
    /// `rank`. Returns `None`, having done nothing, if `rank` is on another node, the counter is
    /// not known to exist, or `copy` returns `None`.
    #[inline(always)]
    pub fn notify_directly(
        &self,
        rank: usize,
        index: usize,
        copy: impl FnOnce() -> Option<()>,
    ) -> Option<()> {
        let counter = self.group.known_counter(rank, index)?;
        let on_node = self.group.targets.get(rank)?.on_node.as_ref()?;
        copy().map(|()| _ = WordUpdate::Add(1).apply(on_node.control.word(counter)))
    }

    /// Gives this rank `count` notification counters, all at 0. The call is collective.
    pub fn set_counters(&self, count: usize) -> Result<()> {
        self.must_be_original()?;
        self.complete_all(None).and(self.group.set_counters(count))
    }

    /// The number of notification counters that `rank` has.
    pub fn counters(&self, rank: usize) -> Result<usize> {
        self.group.counters(rank)
    }

    /// Reads a counter of this rank. If `resets`, the counter is set to 0 in the same atomic step.
    pub fn notifications(&self, index: usize, resets: bool) -> Result<u64> {
        let word = self.group.counter(self.rank(), index)?;
        self.poll();
        let value = read_counter(self.group.local.control.word(word), resets);
        if let Some(inspector) = self.registry().engine.world.inspector() {
            inspector.saw_signal(self.group.name_of(word), None);
        }
        Ok(value)
    }

    /// Reads a counter that this rank is known to have. The read does not synchronise, and is not inspected.
    #[inline]
    pub fn peek_notifications(&self, index: usize) -> u64 {
        self.group.local.control.word(ControlWord::counter(index, self.size())).load(Relaxed)
    }

    /// Waits until a counter of this rank is at least `threshold`, and returns its value.
    pub fn await_notifications(&self, index: usize, threshold: u64) -> Result<u64> {
        self.group.await_word(self.group.counter(self.rank(), index)?, threshold)
    }
}

impl WindowGroup {
    /// Gives this rank `count` notification counters at 0. It takes part in the barriers even if
    /// `count` is too large.
    fn set_counters(&self, count: usize) -> Result<()> {
        let size = self.targets.size();
        let control = self.local.control;
        self.barrier()?;
        let fits = count <= max_counters(size);
        let kept = if fits { count } else { 0 };
        (0..kept)
            .for_each(|index| control.word(ControlWord::counter(index, size)).store(0, Relaxed));
        control.word(ControlWord::COUNTERS).store(kept as u64, Relaxed);
        self.targets.for_each(|target| target.counters.store(0, Relaxed));
        self.barrier()?;
        let limit = max_counters(size);
        fits.then_some(()).ok_or_else(|| {
            Fault::Argument.of(format_args!(
                "a rank has 0 to {limit} notification counters, not {}",
                count as isize
            ))
        })
    }

    /// The number of notification counters that `rank` has. It is fetched once, and then cached.
    #[inline]
    fn counters(&self, rank: usize) -> Result<usize> {
        let target = self.target(rank)?;
        if target.counters.load(Relaxed) == 0 {
            target.counters.store(
                1 + target.fetch(self.requester(), ControlWord::COUNTERS, WordUpdate::Add(0))
                    as usize,
                Relaxed,
            );
        }
        Ok(target.counters.load(Relaxed).saturating_sub(1))
    }

    /// The control word of counter `index` of `rank`, if the cached number of counters shows that
    /// it exists.
    #[inline(always)]
    fn known_counter(&self, rank: usize, index: usize) -> Option<ControlWord> {
        let count = self.targets.get(rank)?.counters.load(Relaxed).saturating_sub(1);
        (index < count).then(|| ControlWord::counter(index, self.targets.size()))
    }

    /// The control word of counter `index` of `rank`.
    #[inline]
    pub fn counter(&self, rank: usize, index: usize) -> Result<ControlWord> {
        match self.counters(rank)? {
            count if index < count => Ok(ControlWord::counter(index, self.targets.size())),
            count => Err(Fault::Argument.of(format_args!(
                "rank {rank} has {count} notification counters, so none is number {}",
                index as isize
            ))),
        }
    }
}
