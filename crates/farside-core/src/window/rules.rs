//! MPI's rules on which epochs may overlap. The MPI routines check them before they synchronise.
//!
//! The engine itself needs none of them, and the Rust API allows the overlaps. A duplicate is outside the
//! standard: its locks are its own, and it may be flushed in any epoch that covers it.

use super::group::Epoch;
use super::handle::Window;
use crate::error::{Error, Fault, Result};
use std::sync::atomic::Ordering::Relaxed;

#[cold]
fn refuse(problem: &str) -> Error {
    Fault::Epoch.of(problem)
}

impl Window {
    /// Fails if a fence has yet to complete transfers. It precedes a post and a free.
    #[inline]
    pub fn check_no_fence_epoch(&self) -> Result<()> {
        if self.group.is_in(Epoch::FenceInUse) && !self.is_derived() {
            return Err(refuse(
                "transfers have followed the last fence; end that epoch with a fence first",
            ));
        }
        Ok(())
    }

    #[inline]
    fn check_no_locks(&self) -> Result<()> {
        let may_hold_locks = self.may_hold_locks.load(Relaxed);
        if self.lock_of_all.load(Relaxed) != 0 || may_hold_locks && self.holds_a_lock() {
            return Err(refuse("this rank holds a lock on the window; unlock it first"));
        }
        self.may_hold_locks.store(false, Relaxed);
        Ok(())
    }

    /// Fails unless a lock may be taken. A fence that a lock follows has opened no epoch.
    #[inline]
    pub fn prepare_lock(&self) -> Result<()> {
        if self.group.is_in(Epoch::None) || self.holder().is_derived() {
            return Ok(());
        } else if self.group.is_in(Epoch::Started) {
            return Err(refuse("a start has opened an access epoch; complete it first"));
        }
        self.holder().check_no_fence_epoch().map(|()| self.group.enter(Epoch::None))
    }

    /// Fails unless a start may be called.
    pub fn check_start(&self) -> Result<()> {
        self.check_no_fence_epoch().and_then(|()| self.check_no_locks())
    }

    /// Fails unless a fence may be called.
    #[inline]
    pub fn check_fence(&self) -> Result<()> {
        self.must_be_original()?;
        if self.group.is_active() {
            return Err(refuse("a start or a post has opened an epoch; end it first"));
        }
        self.check_no_locks()
    }

    /// Fails unless a lock covers a flush of one rank, or of all.
    #[inline(always)]
    pub fn check_flush(&self, rank: Option<usize>) -> Result<()> {
        let is_locked = match rank {
            Some(rank) => self.has_locked(rank),
            None => self.lock_of_all.load(Relaxed) != 0 || self.holds_a_lock(),
        };
        if is_locked || self.is_derived() {
            return Ok(());
        }
        // A rank that does not exist is the more telling error.
        rank.map(|rank| self.group.target(rank)).transpose()?;
        Err(refuse(
            "a flush needs a lock of its target; only a fence or a complete ends other transfers",
        ))
    }
}
