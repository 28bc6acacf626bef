//! Epochs, and completing transfers.

use super::handle::Window;
use crate::error::{InRoutine, Result};
use crate::inspect;
use bytemuck::Pod;
use farside_core::api::Error as Cause;
use farside_core::api::window::{self, LockType};
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;

#[derive(Clone, Copy, Debug)]
enum EpochKind {
    Lock(usize),
    LockOfAll,
    Access,
    Exposure,
}

/// An open epoch of a window. Dropping this guard ends the epoch, and ends the job if that fails.
/// Call [`end`](Self::end) to handle the error instead.
#[must_use = "dropping the guard ends the epoch"]
pub struct Epoch<'w>(&'w window::Window, EpochKind, PhantomData<*const ()>);

impl Epoch<'_> {
    #[inline]
    fn close(&self) -> Result<(), Cause> {
        match self.1 {
            EpochKind::Lock(rank) => self.0.unlock(rank),
            EpochKind::LockOfAll => self.0.unlock_all(),
            EpochKind::Access => self.0.end_access(),
            EpochKind::Exposure => self.0.end_exposure(true).map(drop),
        }
    }

    /// Completes the epoch's transfers, and ends the epoch. For an epoch from
    /// [`post`](Window::post), waits until the origins have ended their access epochs.
    ///
    /// # Errors
    /// If a rank on another node has refused a transfer because its memory handle was stale.
    #[inline]
    #[track_caller]
    pub fn end(self) -> Result<()> {
        let _call = inspect::enter("Epoch::end");
        ManuallyDrop::new(self).close().in_routine("Epoch::end")
    }
}

impl Drop for Epoch<'_> {
    #[inline]
    fn drop(&mut self) {
        let _call = inspect::enter_without_line("Epoch::drop");
        self.close().or_end_job("Epoch::drop");
    }
}

impl fmt::Debug for Epoch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Epoch").field(&self.1).finish()
    }
}

/// # Epochs
///
/// A transfer needs an epoch that covers its target. Opening an epoch fails if a rank does not
/// exist, or if this window already has such an epoch open. Locks are fair, and the target does not
/// have to call the library to grant one.
impl<T: Pod> Window<'_, T> {
    /// Runs an engine call as the public `routine`.
    #[inline(always)]
    #[track_caller]
    pub(super) fn call<R>(
        &self,
        routine: &'static str,
        work: impl FnOnce(&window::Window) -> Result<R, Cause>,
    ) -> Result<R> {
        let _call = inspect::enter(routine);
        work(&self.core).in_routine(routine)
    }

    fn epoch(&self, kind: EpochKind) -> Epoch<'_> {
        Epoch(&self.core, kind, PhantomData)
    }

    /// Takes an exclusive lock on `rank`, waiting until nobody else holds a lock on it.
    #[inline]
    #[track_caller]
    pub fn lock_exclusive(&self, rank: usize) -> Result<Epoch<'_>> {
        self.call("Window::lock_exclusive", |core| core.lock(rank, LockType::Exclusive))
            .map(|()| self.epoch(EpochKind::Lock(rank)))
    }

    /// Takes a shared lock on `rank`, waiting until nobody holds an exclusive lock on it.
    #[inline]
    #[track_caller]
    pub fn lock_shared(&self, rank: usize) -> Result<Epoch<'_>> {
        self.call("Window::lock_shared", |core| core.lock(rank, LockType::Shared))
            .map(|()| self.epoch(EpochKind::Lock(rank)))
    }

    /// Opens an epoch with a shared lock on every rank. The ranks of this node are locked when it
    /// returns. A rank on another node is locked by the first transfer to it, which may therefore wait.
    #[track_caller]
    pub fn lock_all(&self) -> Result<Epoch<'_>> {
        self.call("Window::lock_all", |core| core.lock_all(LockType::Shared))
            .map(|()| self.epoch(EpochKind::LockOfAll))
    }

    /// Opens an exposure epoch, which lets each of `origins` [`start`](Self::start) one access
    /// epoch on this rank. Does not wait for the origins.
    #[track_caller]
    pub fn post(&self, origins: &[usize]) -> Result<Epoch<'_>> {
        self.call("Window::post", |core| core.post(origins))
            .map(|()| self.epoch(EpochKind::Exposure))
    }

    /// Opens an access epoch on `targets`. Waits until each target has called [`post`](Self::post),
    /// so that no transfer has to wait for that.
    #[track_caller]
    pub fn start(&self, targets: &[usize]) -> Result<Epoch<'_>> {
        self.call("Window::start", |core| core.start(targets.into(), true))
            .map(|()| self.epoch(EpochKind::Access))
    }

    /// A [`barrier`](Self::barrier), after which an epoch covers every rank until the next
    /// [`start`](Self::start). Collective.
    #[inline]
    #[track_caller]
    pub fn fence(&self) -> Result<()> {
        self.call("Window::fence", |core| core.fence(true))
    }

    /// Completes this rank's transfers, and waits until every rank has done the same. Epochs stay
    /// open. Collective.
    #[inline]
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.call("Window::barrier", window::Window::barrier)
    }

    /// Completes the transfers made through this window to `rank`.
    #[inline]
    #[track_caller]
    pub fn flush(&self, rank: usize) -> Result<()> {
        self.call("Window::flush", |core| core.flush(Some(rank)))
    }

    /// Completes all transfers made through this window.
    #[inline]
    #[track_caller]
    pub fn flush_all(&self) -> Result<()> {
        self.call("Window::flush_all", |core| core.flush(None))
    }

    /// Orders this thread's loads and stores. Call it in a loop that polls this rank's elements.
    pub fn sync(&self) {
        self.core.sync();
    }
}
