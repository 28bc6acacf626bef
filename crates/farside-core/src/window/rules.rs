//! MPI's rules on which epochs may overlap. The MPI routines check them before they synchronise.
//!
//! The engine itself needs none of these rules, and the Rust API allows the overlaps. A duplicate
//! is outside the standard: it has its own locks, and it may be flushed in any epoch that covers
//! it.

use super::group::ActiveEpoch;
use super::handle::Window;
use crate::error::{Error, Fault, Result};
use std::sync::atomic::Ordering::Relaxed;

#[cold]
fn refuse(problem: &str) -> Error {
    Fault::Epoch.of(problem)
}

impl Window {
    /// Fails if transfers have followed the last fence. It is checked before a post and before a
    /// free.
    #[inline]
    pub fn check_no_fence_epoch(&self) -> Result<()> {
        if self.group.is_in(ActiveEpoch::FenceInUse) && !self.is_derived() {
            return Err(refuse(
                "transfers have followed the last fence; end that epoch with a fence first",
            ));
        }
        Ok(())
    }

    #[inline]
    fn check_no_locks(&self) -> Result<()> {
        if self.holds_a_lock() {
            return Err(refuse("this rank holds a lock on the window; unlock it first"));
        }
        self.may_hold_locks.store(false, Relaxed);
        Ok(())
    }

    /// Fails unless a lock may be taken. If no transfer has followed the last fence, that fence now
    /// counts as having opened no epoch.
    #[inline]
    pub fn prepare_lock(&self) -> Result<()> {
        if self.group.is_in(ActiveEpoch::None) || self.lock_owner().is_derived() {
            return Ok(());
        } else if self.group.is_in(ActiveEpoch::Started) {
            return Err(refuse("a start has opened an access epoch; complete it first"));
        }
        self.lock_owner().check_no_fence_epoch().map(|()| self.group.enter(ActiveEpoch::None))
    }

    /// Fails unless a start may be called.
    pub fn check_start(&self) -> Result<()> {
        self.check_no_fence_epoch().and_then(|()| self.check_no_locks())
    }

    /// Fails unless a fence may be called.
    #[inline]
    pub fn check_fence(&self) -> Result<()> {
        self.must_be_original()?;
        if self.group.has_pscw_epoch() {
            return Err(refuse("a start or a post has opened an epoch; end it first"));
        }
        self.check_no_locks()
    }

    /// Fails unless a lock covers a flush of one rank, or of all.
    #[inline(always)]
    pub fn check_flush(&self, rank: Option<usize>) -> Result<()> {
        let is_locked = match rank {
            Some(rank) => self.has_locked(rank),
            None => self.holds_a_lock(),
        };
        if is_locked || self.is_derived() {
            return Ok(());
        }
        // If the rank does not exist, that is the more useful error.
        rank.map(|rank| self.group.target(rank)).transpose()?;
        Err(refuse(
            "a flush needs a lock of its target; only a fence or a complete ends other transfers",
        ))
    }
}
