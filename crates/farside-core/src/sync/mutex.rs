//! A mutex that the loom models can see. Outside the models, it is the standard library's.
//!
//! Loom runs all of a model's threads on one real thread, so a standard mutex that is held across
//! an atomic access would deadlock a model.

#[cfg(loom)]
pub use loom::sync::{Mutex, MutexGuard};
#[cfg(not(loom))]
pub use {
    super::lock,
    std::sync::{Mutex, MutexGuard},
};

#[cfg(loom)]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}
