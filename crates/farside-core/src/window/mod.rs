//! Windows: memory that a group of PEs expose to each other, each with its own length, and MPI's
//! epochs that govern access to it.
//!
//! A window's memory is a region of its PE. A transfer is a plain copy if the target's memory is in
//! the node's pool, and uses cross-memory attach if that memory is private to another process of
//! the node. Otherwise the transfer goes through `protocol`, as any other operation does. No
//! transfer needs the target's program to make a call.
//!
//! Files are listed from the bottom up.

mod stripes;

mod control;

mod sync;

mod lock;

mod attachments;

mod access;

mod region;

mod agreement;

mod registry;

mod target;

mod targets;

mod group;

mod create;

mod transfer;

mod held;

mod context;

mod handle;

mod notify;

mod passive;

mod epochs;

mod rules;

mod dynamic;

mod registered;

#[cfg(all(test, loom))]
mod models;

pub use crate::kernel::accumulate::{
    AccumulateKernel, AccumulateOp, Class, Element, Function, KernelLookup, Opcode, kernel,
};
pub use crate::kernel::layout::{Buffer, Layout};
pub use agreement::{Figures, Members};
pub use control::max_counters;
pub use create::WindowMemory;
pub use dynamic::MemoryHandle;
pub use handle::Window;
pub use lock::LockType;
pub use registered::RegisteredBuffer;
pub use registry::WindowRegistry;
pub use transfer::Transfer;
