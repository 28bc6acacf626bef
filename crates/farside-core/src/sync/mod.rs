//! Synchronisation primitives. The loom models replace their atomics, mutexes and futex.

pub mod atomic;
pub mod event_count;
pub mod futex;
pub mod hint;
pub mod mutex;
pub mod request_ring;
pub mod shared_copy;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex even if it is poisoned. No mutex of the engine guards an invariant that a panic
/// could break.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
