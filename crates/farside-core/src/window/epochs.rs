//! Opening and closing epochs, and completing transfers.

use super::context::Completion;
use super::group::Epoch;
use super::handle::Window;
use super::sync::{self, LockType};
use crate::error::{Fault, Result};
use crate::transport::shm::complete_writes;
use std::sync::atomic::Ordering::Relaxed;

impl Window {
    /// The window that holds its locks.
    #[inline(always)]
    pub(super) fn holder(&self) -> &Self {
        if self.only.is_none() {
            self
        } else {
            self.lineage().find(|window| window.only.is_none()).unwrap_or(self)
        }
    }

    #[inline(always)]
    fn acquire(&self, rank: usize, lock: LockType) -> Result<()> {
        let (target, origin) = (self.group.target(rank)?, self.context.origin(&self.group));
        sync::lock(lock, |word, value| target.fetch_add(origin, word, value), self.registry())
    }

    #[inline(always)]
    fn release(&self, rank: usize, lock: u8) -> Result<()> {
        sync::unlock(lock, |word, change| {
            self.group.target(rank)?.signal(self.context.origin(&self.group), word, change);
            Ok(())
        })
    }

    /// Completes what an epoch of this window has covered.
    #[inline(always)]
    fn complete_epoch(&self, rank: Option<usize>) -> Result<()> {
        self.poll();
        match () {
            () if self.context.is_prompt() => Ok(()),
            () if self.has_duplicates.load(Relaxed) => self.complete_all(rank),
            () => self.context.complete(&self.group, rank, Completion::Remote),
        }
    }

    pub(super) fn holds_a_lock(&self) -> bool {
        self.locks.iter().chain([&self.lock_of_all]).any(|lock| lock.load(Relaxed) != 0)
    }

    /// Waits for the lock of `rank`.
    #[inline]
    pub fn lock(&self, rank: usize, lock: LockType) -> Result<()> {
        let window = self.holder();
        window.group.target(rank)?;
        if window.locks[rank].load(Relaxed) | window.lock_of_all.load(Relaxed) != 0 {
            return Err(Fault::Epoch.of(format_args!("rank {rank} is locked already")));
        }
        window.may_hold_locks.store(true, Relaxed);
        window.acquire(rank, lock).map(|()| window.locks[rank].store(lock as u8, Relaxed))
    }

    /// Completes the transfers to `rank`, and gives its lock up even if one of them fails.
    #[inline]
    pub fn unlock(&self, rank: usize) -> Result<()> {
        let window = self.holder();
        window.group.target(rank)?;
        let lock = window.locks[rank].load(Relaxed);
        if lock == 0 {
            return Err(Fault::Epoch.of(format_args!("rank {rank} is not locked")));
        }
        let outcome = window.complete_epoch(Some(rank));
        window.locks[rank].store(0, Relaxed);
        window.release(rank, lock).and(outcome)
    }

    /// Locks every rank, in order. `lock` is not exclusive.
    pub fn lock_all(&self, lock: LockType) -> Result<()> {
        let window = self.holder();
        if window.holds_a_lock() {
            return Err(Fault::Epoch.of("some rank is locked already"));
        }
        (0..self.size()).try_for_each(|rank| window.acquire(rank, lock))?;
        window.lock_of_all.store(lock as u8, Relaxed);
        Ok(())
    }

    /// Completes all transfers, and gives those locks up.
    pub fn unlock_all(&self) -> Result<()> {
        let (window, lock) = (self.holder(), self.holder().lock_of_all.load(Relaxed));
        if lock == 0 {
            return Err(Fault::Epoch.of("the ranks have not been locked all at once"));
        }
        let outcome = window.complete_epoch(None);
        window.lock_of_all.store(0, Relaxed);
        let ranks = if lock == LockType::Unchecked as u8 { 1 } else { self.size() };
        (0..ranks).try_for_each(|rank| window.release(rank, lock)).and(outcome)
    }

    #[inline(always)]
    fn complete(&self, rank: Option<usize>, completion: Completion) -> Result<()> {
        self.poll();
        // The buffers are freed whatever else is wrong.
        let is_prompt = self.context.is_prompt() || rank.is_some_and(|rank| rank >= self.size());
        let outcome =
            if is_prompt { Ok(()) } else { self.context.complete(&self.group, rank, completion) };
        rank.map_or(Ok(()), |rank| self.admit(rank)).and(outcome)
    }

    /// Completes this context's transfers to one rank, or to all.
    #[inline(always)]
    pub fn flush(&self, rank: Option<usize>) -> Result<()> {
        self.complete(rank, Completion::Remote).inspect(|()| complete_writes())
    }

    /// Does a flush of `rank` if this window has locked it and that is no more than a fence, and returns whether it did.
    #[inline(always)]
    pub fn flush_directly(&self, rank: usize) -> Option<()> {
        self.complete_directly(rank, Completion::Remote)
    }

    /// The same for a local flush, which needs no fence.
    #[inline(always)]
    pub fn flush_local_directly(&self, rank: usize) -> Option<()> {
        self.complete_directly(rank, Completion::Local)
    }

    #[inline(always)]
    fn complete_directly(&self, rank: usize, completion: Completion) -> Option<()> {
        let is_open = self.is_plain && rank < self.locks.len() && self.has_locked(rank);
        if !is_open || !self.context.is_prompt() || self.group.is_freed.load(Relaxed) {
            return None;
        }
        if completion == Completion::Remote {
            complete_writes();
        }
        self.poll();
        Some(())
    }

    /// Waits until their buffers are free.
    #[inline(always)]
    pub fn flush_local(&self, rank: Option<usize>) -> Result<()> {
        self.complete(rank, Completion::Local)
    }

    /// Orders this thread's loads and stores.
    pub fn sync(&self) {
        self.poll();
        complete_writes();
    }

    /// Completes all transfers, and waits until every rank has done so. Epochs stay as they are.
    #[inline]
    pub fn barrier(&self) -> Result<()> {
        self.must_be_original()?;
        self.group.advance(Epoch::FenceInUse, Epoch::FenceCalled);
        self.complete_all(None).and(self.group.barrier())
    }

    /// The same, and then every rank may be accessed if it `opens` an epoch.
    #[inline]
    pub fn fence(&self, opens: bool) -> Result<()> {
        self.barrier()
            .inspect(|()| self.group.enter(if opens { Epoch::FenceCalled } else { Epoch::None }))
    }

    /// Opens an exposure epoch for these origins.
    pub fn post(&self, origins: &[usize]) -> Result<()> {
        self.group.post(origins)
    }

    /// Ends it if they have all completed, or if it `blocks`, once they have.
    pub fn end_exposure(&self, blocks: bool) -> Result<bool> {
        self.group.end_exposure(blocks)
    }

    /// Opens an access epoch, once these targets have posted.
    pub fn start(&self, targets: Vec<usize>) -> Result<()> {
        self.group.start(targets)
    }

    /// Ends it. Its targets have heard by then: programs test for that once, after a barrier of their own.
    pub fn end_access(&self) -> Result<()> {
        // On one line the news cannot overtake the transfers.
        let has_one_line =
            self.is_plain && !self.is_derived() && !self.has_duplicates.load(Relaxed);
        let outcome = if has_one_line { Ok(()) } else { self.complete_all(None) };
        outcome.and(self.group.complete()).and(self.complete_all(None))
    }

    /// Completes its transfers, so that it can be dropped. Unless it is derived, all ranks call it together,
    /// and no peer touches this rank's memory afterwards.
    pub fn close(&self) -> Result<()> {
        if self.is_derived() && self.group.is_freed.load(Relaxed) {
            return Ok(());
        } else if self.holds_a_lock() || !self.is_derived() && self.group.is_active() {
            return Err(Fault::Epoch.of("an epoch is still open; close it first"));
        }
        match self.is_derived() {
            true => self.context.complete(&self.group, None, Completion::Remote),
            false => self.complete_all(None).and_then(|()| self.group.free()),
        }
    }

    /// Gives the memory of a closed window back to the pool.
    pub fn dispose(&self) {
        if !self.is_derived() && self.group.is_freed.load(Relaxed) {
            self.registry()
                .remove(&self.group.exposure, self.group.targets.iter().map(|target| target.id));
        }
    }
}
