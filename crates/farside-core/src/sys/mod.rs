//! The machine: memory mappings, atomics, sleeping, and the copy and reduce kernels.

pub mod atomic;
pub mod bell;
pub mod bytes;
pub mod capacity;
pub mod clock;
pub mod combine;
mod copy;
pub mod cpus;
pub mod executable;
pub mod file;
mod futex;
pub mod mapping;
mod patrol;
pub mod reduce;
pub mod roster;
pub mod stdio;
pub mod strided;
pub mod waiter;
