//! Completing transfers, opening and closing active-target epochs, and freeing.

use super::context::Completion;
use super::group::ActiveEpoch;
use super::handle::Window;
use crate::error::{Fault, Result};
use crate::transport::shm::complete_writes;
use std::sync::atomic::Ordering::Relaxed;

impl Window {
    #[inline(always)]
    fn complete(&self, rank: Option<usize>, completion: Completion) -> Result<()> {
        self.poll();
        // Complete the transfers first, so that their buffers are free even if the call is invalid.
        let is_synchronous =
            self.context.is_synchronous() || rank.is_some_and(|rank| rank >= self.size());
        let outcome = if is_synchronous {
            Ok(())
        } else {
            self.context.complete(&self.group, rank, completion)
        };
        rank.map_or(Ok(()), |rank| self.check_access(rank)).and(outcome)
    }

    /// Completes this context's transfers to one rank, or to all.
    #[inline(always)]
    pub fn flush(&self, rank: Option<usize>) -> Result<()> {
        self.complete(rank, Completion::Remote).inspect(|()| complete_writes())
    }

    /// The fast path of a flush of `rank`, for when this window has locked that rank and a memory
    /// fence is enough. Returns `None`, having done nothing, in any other case.
    #[inline(always)]
    pub fn flush_directly(&self, rank: usize) -> Option<()> {
        self.complete_directly(rank, Completion::Remote)
    }

    /// Like [`Self::flush_directly`], for a local flush, which needs no memory fence.
    #[inline(always)]
    pub fn flush_local_directly(&self, rank: usize) -> Option<()> {
        self.complete_directly(rank, Completion::Local)
    }

    #[inline(always)]
    fn complete_directly(&self, rank: usize, completion: Completion) -> Option<()> {
        let is_open = self.allows_direct_copy && rank < self.locks.len() && self.has_locked(rank);
        if !is_open || !self.context.is_synchronous() || self.group.is_freed.load(Relaxed) {
            return None;
        }
        if completion == Completion::Remote {
            complete_writes();
        }
        self.poll();
        Some(())
    }

    /// Waits until the buffers of this context's transfers to one rank, or to all, may be reused.
    #[inline(always)]
    pub fn flush_local(&self, rank: Option<usize>) -> Result<()> {
        self.complete(rank, Completion::Local)
    }

    /// Orders this thread's loads and stores, as `MPI_Win_sync` does.
    pub fn sync(&self) {
        self.poll();
        complete_writes();
        if let Some(checker) =
            self.group.checker().filter(|_| self.group.has_lent_addresses.load(Relaxed))
        {
            checker.may_store();
        }
    }

    /// Completes all transfers, and waits until every rank has done so. It opens and closes no
    /// epoch.
    #[inline]
    pub fn barrier(&self) -> Result<()> {
        self.must_be_original()?;
        self.group.advance(ActiveEpoch::FenceInUse, ActiveEpoch::FenceCalled);
        self.complete_all(None).and(self.group.barrier())
    }

    /// Like [`Self::barrier`]. If `opens`, an epoch follows in which every rank may be accessed.
    #[inline]
    pub fn fence(&self, opens: bool) -> Result<()> {
        self.barrier().inspect(|()| {
            self.group.enter(if opens { ActiveEpoch::FenceCalled } else { ActiveEpoch::None })
        })
    }

    /// Opens an exposure epoch for these origins.
    pub fn post(&self, origins: &[usize]) -> Result<()> {
        self.group.post(origins)
    }

    /// Ends the exposure epoch if all its origins have completed, and returns whether it did. If
    /// `blocks`, it waits for them.
    pub fn end_exposure(&self, blocks: bool) -> Result<bool> {
        self.group.end_exposure(blocks)
    }

    /// Opens an access epoch. If it `waits`, these targets have posted when it returns.
    pub fn start(&self, targets: Vec<usize>, waits: bool) -> Result<()> {
        self.group.start(targets, waits)
    }

    /// Ends the access epoch. The targets have received the completion when this returns, because
    /// some programs call `MPI_Win_test` only once, after a barrier of their own.
    pub fn end_access(&self) -> Result<()> {
        // The completion signal cannot overtake transfers on the same stream.
        let has_one_stream =
            self.allows_direct_copy && !self.is_derived() && !self.has_duplicates.load(Relaxed);
        let outcome = if has_one_stream { Ok(()) } else { self.complete_all(None) };
        outcome.and(self.group.complete()).and(self.complete_all(None))
    }

    /// Completes the window's transfers, so that it can be dropped. Unless the window is a
    /// duplicate or a view, this is collective, and no peer touches this rank's memory afterwards.
    pub fn close(&self) -> Result<()> {
        if self.is_derived() && self.group.is_freed.load(Relaxed) {
            return Ok(());
        } else if self.holds_a_lock() || !self.is_derived() && self.group.has_pscw_epoch() {
            return Err(Fault::Epoch.of("an epoch is still open; close it first"));
        }
        if self.is_derived() {
            self.context.complete(&self.group, None, Completion::Remote)
        } else {
            self.complete_all(None).and_then(|()| self.group.free())
        }
    }

    /// Closes and disposes of the window without waiting for a peer.
    ///
    /// # Safety
    /// No rank has an outstanding transfer to this one, nor this rank to any other, and none will start one.
    pub unsafe fn abandon(&self) {
        self.group.is_freed.store(true, Relaxed);
        self.dispose();
    }

    /// Gives the memory of a closed window back to the pool.
    pub fn dispose(&self) {
        if !self.is_derived() && self.group.is_freed.load(Relaxed) {
            self.registry().remove(&self.group.local);
        }
    }
}
