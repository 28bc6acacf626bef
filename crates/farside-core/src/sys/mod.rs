//! The machine: memory mappings, atomics, sleeping, the copy and reduce kernels, and UCX.

pub mod atomic;
pub mod bell;
pub mod bytes;
pub mod cancellation;
pub mod capacity;
pub mod clock;
pub mod combine;
mod copy;
pub mod cpus;
pub mod descriptor;
pub mod errand;
pub mod executable;
pub mod file;
pub mod foreign;
mod futex;
mod imports;
pub mod library;
pub mod mapping;
pub mod numa;
mod patrol;
pub mod pause;
pub mod procfs;
pub mod reduce;
pub mod roster;
pub mod sanitizer;
pub mod stack;
pub mod stdio;
pub mod strided;
pub mod symbols;
pub mod threads;
pub mod turnstile;
pub mod ucx;
pub mod unwind;
pub mod vault;
pub mod waiter;
mod weak;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// No lock of the engine guards an invariant that a panic could break.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A hash that is the same on every PE.
pub fn digest(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
