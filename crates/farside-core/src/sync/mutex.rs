//! Mutexes that the loom models can see. Outside the models, both are the standard library's.
//!
//! Loom runs all of a model's threads on one real thread, so a standard mutex that is held across
//! an atomic access would deadlock a model.

#[cfg(not(loom))]
pub use {
    super::lock,
    std::sync::{Mutex, Mutex as TryMutex, MutexGuard, MutexGuard as TryMutexGuard},
};
#[cfg(loom)]
pub use {
    loom::sync::{Mutex, MutexGuard},
    model::{TryMutex, TryMutexGuard, lock},
};

#[cfg(loom)]
mod model {
    use loom::sync::atomic::{AtomicBool, Ordering::*};
    use std::ops::{Deref, DerefMut};
    use std::sync::{LockResult, TryLockError, TryLockResult};

    pub fn lock<T>(mutex: &super::Mutex<T>) -> super::MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }

    /// A mutex for callers of `try_lock`. Loom's own mutex blocks a thread that is about to call
    /// `try_lock`, and so hides most of the schedules in which that call fails.
    pub struct TryMutex<T> {
        is_locked: AtomicBool,
        value: std::sync::Mutex<T>,
    }

    pub struct TryMutexGuard<'a, T> {
        // Fields are dropped in order, so the value is free before another thread can get the lock.
        value: std::sync::MutexGuard<'a, T>,
        _unlock: Unlock<'a>,
    }

    struct Unlock<'a>(&'a AtomicBool);

    impl<T> From<T> for TryMutex<T> {
        fn from(value: T) -> Self {
            Self { is_locked: AtomicBool::new(false), value: value.into() }
        }
    }

    impl<T> TryMutex<T> {
        pub fn try_lock(&self) -> TryLockResult<TryMutexGuard<'_, T>> {
            if self.is_locked.compare_exchange(false, true, Acquire, Relaxed).is_err() {
                return Err(TryLockError::WouldBlock);
            }
            let value = self.value.try_lock().unwrap();
            Ok(TryMutexGuard { value, _unlock: Unlock(&self.is_locked) })
        }

        pub fn lock(&self) -> LockResult<TryMutexGuard<'_, T>> {
            loop {
                if let Ok(guard) = self.try_lock() {
                    return Ok(guard);
                }
                loom::thread::yield_now();
            }
        }
    }

    impl Drop for Unlock<'_> {
        fn drop(&mut self) {
            // Once a model has failed, a call into loom would panic again and abort the process.
            if !std::thread::panicking() {
                self.0.store(false, Release);
            }
        }
    }

    impl<T> Deref for TryMutexGuard<'_, T> {
        type Target = T;

        fn deref(&self) -> &T {
            &self.value
        }
    }

    impl<T> DerefMut for TryMutexGuard<'_, T> {
        fn deref_mut(&mut self) -> &mut T {
            &mut self.value
        }
    }
}
