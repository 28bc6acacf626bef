//! A mutex with two kinds of caller. A thread that only polls for progress skips the lock while
//! a thread that needs it is waiting, so pollers cannot starve that thread.

use crate::os::sanitizer::Unsanitized;
use crate::sync::atomic::{AtomicU32, Ordering::Relaxed};
use crate::sync::mutex::{TryMutex, TryMutexGuard};
use std::ops::{Deref, DerefMut};
use std::sync::{PoisonError, TryLockError};

/// The mutex. Like [`crate::sync::lock`], it ignores poisoning.
pub struct PollingMutex<T> {
    value: TryMutex<T>,
    /// How many threads are blocked in [`Self::lock`].
    waiters: AtomicU32,
}

/// The locked value. The holder also does other threads' work, under synchronisation that
/// ThreadSanitizer cannot see, so the sanitizers ignore the holder meanwhile.
pub struct Guard<'a, T> {
    value: TryMutexGuard<'a, T>,
    _unsanitized: Unsanitized,
}

impl<T> PollingMutex<T> {
    /// An unlocked mutex.
    pub fn new(value: T) -> Self {
        Self { value: value.into(), waiters: 0.into() }
    }

    #[inline]
    fn lock_if_free(&self) -> Option<TryMutexGuard<'_, T>> {
        match self.value.try_lock() {
            Ok(value) => Some(value),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Locks the mutex, waiting if necessary.
    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        let value = self.lock_if_free().unwrap_or_else(|| {
            self.waiters.fetch_add(1, Relaxed);
            let value = self.value.lock().unwrap_or_else(PoisonError::into_inner);
            self.waiters.fetch_sub(1, Relaxed);
            value
        });
        Guard { value, _unsanitized: Unsanitized::begin() }
    }

    /// Locks the mutex, unless another thread holds it or is waiting for it.
    #[inline]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        let value = (self.waiters.load(Relaxed) == 0).then(|| self.lock_if_free())??;
        Some(Guard { value, _unsanitized: Unsanitized::begin() })
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}
