//! Locks.

use crate::block::Block;
use crate::error::{InRoutine, Result};
use crate::inspect;
use farside_core::api::{self, Engine, Pe, Purpose, Route, RoutedLock};
use std::fmt;
use std::marker::PhantomData;

/// A lock that one thread of one PE holds at a time, in order of arrival. It comes from
/// [`Job::new_lock`](crate::Job::new_lock). In a job with several nodes, the threads of one PE join
/// the lock's queue one at a time.
///
/// ```
/// # farside::run(|job| {
/// let (lock, total) = (job.new_lock()?, job.cell(0.0)?);
/// let guard = lock.acquire();
/// total.on(0).put(total.on(0).get() + 0.5);
/// drop(guard);
/// job.barrier()?;
/// assert_eq!(total.on(0).get(), 0.5 * job.pes() as f64);
/// # farside::Result::<()>::Ok(()) }).unwrap();
/// ```
pub struct Lock<'j>(Block<'j>);

impl<'j> Lock<'j> {
    /// Collective.
    pub(crate) fn new(engine: &'j Engine) -> Result<Self> {
        Block::new("Job::new_lock", engine, Purpose::Lock, 8, 8).map(Self)
    }

    /// The lock as `Ok` if loads and stores reach its word, or as `Err` if this job's operations go
    /// through streams. `Err` is not a failure here.
    #[inline(always)]
    fn engine_lock(&self) -> Result<api::Lock<'_>, RoutedLock<'_>> {
        match self.0.engine.world.route() {
            Route(None) => Ok(api::Lock::in_word(self.0.span.on(Pe(0)), self.0.address())),
            _ => Err(RoutedLock::new(&self.0.engine.runtime, self.0.span)),
        }
    }

    /// Waits for this thread's turn, and takes the lock. The lock is not reentrant: a thread that
    /// already holds it waits forever.
    #[inline]
    #[track_caller]
    pub fn acquire(&self) -> LockGuard<'_> {
        let _call = inspect::enter("Lock::acquire");
        let waiter = &api::described(self.0.engine.waiter(), |_| ("Lock::acquire", String::new()));
        self.engine_lock()
            .map_or_else(|lock| lock.acquire(waiter), |lock| lock.acquire(waiter))
            .or_end_job("Lock::acquire");
        LockGuard(self, PhantomData)
    }

    /// Takes the lock if nobody holds or awaits it.
    #[inline]
    #[track_caller]
    pub fn try_acquire(&self) -> Option<LockGuard<'_>> {
        let _call = inspect::enter("Lock::try_acquire");
        let is_held =
            self.engine_lock().map_or_else(|lock| lock.try_acquire(), |lock| lock.try_acquire());
        self.0.engine.waiter().tested(is_held).or_end_job("Lock::try_acquire");
        is_held.then(|| LockGuard(self, PhantomData))
    }
}

impl fmt::Debug for Lock<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lock").finish_non_exhaustive()
    }
}

/// Holds a [`Lock`]. Dropping the guard completes this thread's puts on the default context, and
/// releases the lock.
#[derive(Debug)]
#[must_use = "dropping the guard releases the lock"]
pub struct LockGuard<'a>(&'a Lock<'a>, PhantomData<*const ()>);

impl Drop for LockGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        let _call = inspect::enter_without_line("LockGuard::drop");
        let waiter = self.0.0.engine.waiter();
        self.0
            .engine_lock()
            .map_or_else(|lock| lock.release(waiter), |lock| lock.release(waiter))
            .or_end_job("LockGuard::drop");
    }
}
