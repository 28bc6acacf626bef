//! The machine: memory mappings, atomics, sleeping, the copy and reduce kernels, and UCX.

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
pub mod library;
pub mod mapping;
mod patrol;
pub mod reduce;
pub mod roster;
pub mod stdio;
pub mod strided;
pub mod ucx;
pub mod waiter;
