//! Windows: memory that a group of PEs exposes to each other, each with its own length, and MPI's epochs.
//!
//! A window's memory is a row of its PE's region table. A transfer is a copy if the target's memory is in the
//! node's pool, and cross-memory attach if it is private to a process of the node. Otherwise it goes through
//! `protocol`, as any other operation does. No transfer needs the target's program to make a call.
//!
//! Files are listed from the bottom up.

mod control;

mod sync;

mod attachments;

mod access;

mod region;

mod registry;

mod target;

mod group;

mod create;

mod transfer;

mod held;

mod context;

mod handle;

mod notify;

mod epochs;

mod rules;

mod dynamic;

#[cfg(all(test, loom))]
mod models;

pub use crate::kernel::accumulate::{
    AccumulateOp, Class, Element, Function, Kernel, Kernels, Opcode, kernel,
};
pub use crate::kernel::layout::{Buffer, Layout};
pub use control::most_counters;
pub use create::{ExchangeWords, Gather, WindowMemory};
pub use dynamic::MemoryHandle;
pub use handle::Window;
pub use registry::WindowRegistry;
pub use sync::LockType;
pub use transfer::Transfer;
