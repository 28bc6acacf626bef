//! A mutex with two kinds of caller. A thread that only polls for progress skips the lock while a thread that
//! needs it is waiting, so pollers cannot starve that thread.

use crate::os::sanitizer::Unsanitized;
use crate::sync::atomic::{AtomicU32, Ordering::Relaxed};
use crate::sync::mutex::{TryMutex, TryMutexGuard};
use std::ops::{Deref, DerefMut};
use std::sync::{PoisonError, TryLockError};

/// As with [`crate::sync::lock`], a panic does not spoil it.
pub struct PollingMutex<T> {
    value: TryMutex<T>,
    /// The threads that are waiting for it.
    claimants: AtomicU32,
}

/// The locked value. Its holder works for other threads too, in an order that ThreadSanitizer cannot see.
pub struct Guard<'a, T> {
    value: TryMutexGuard<'a, T>,
    _unsanitized: Unsanitized,
}

impl<T> PollingMutex<T> {
    /// Nobody has it.
    pub fn new(value: T) -> Self {
        Self { value: value.into(), claimants: 0.into() }
    }

    #[inline]
    fn if_free(&self) -> Option<TryMutexGuard<'_, T>> {
        match self.value.try_lock() {
            Ok(value) => Some(value),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Waits for it.
    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        let value = self.if_free().unwrap_or_else(|| {
            self.claimants.fetch_add(1, Relaxed);
            let value = self.value.lock().unwrap_or_else(PoisonError::into_inner);
            self.claimants.fetch_sub(1, Relaxed);
            value
        });
        Guard { value, _unsanitized: Unsanitized::begin() }
    }

    /// Takes it, unless another thread has it or is waiting for it.
    #[inline]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        let value = (self.claimants.load(Relaxed) == 0).then(|| self.if_free())??;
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
