//! Windows: memory that a group of PEs exposes to each other, each with its own length, and MPI's epochs.
//!
//! A transfer is a copy where the target's memory is in the pool, a system call where it is private to a
//! process of the node, and otherwise a request that the target's agent or network thread serves. None
//! needs the target's program. Files are listed from the bottom up.

mod layout;

mod operator;

mod control;

mod attachments;

mod access;

mod exposure;

mod refusals;

mod request_slot;

mod registry;

mod target;

mod group;

mod create;

mod transfer;

mod pending;

mod context;

mod handle;

mod notify;

mod epochs;

mod rules;

mod dynamic;

pub use access::Verb;
pub use control::most_counters;
pub use create::{Gather, WindowMemory, Words};
pub use dynamic::MemoryHandle;
pub use epochs::LockType;
pub use handle::Window;
pub use layout::Layout;
pub use operator::{AccumulateOp, Class, Element, Function, Kernel, Kernels, kernel};
pub use registry::WindowRegistry;
pub use transfer::{Buffer, Transfer};
