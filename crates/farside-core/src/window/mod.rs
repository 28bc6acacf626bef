//! Windows: memory that a group of PEs exposes to each other, each with its own length, and MPI's epochs.
//!
//! A transfer is a copy where the target's memory is in the pool, a system call where it is private to a
//! process of the node, and otherwise a request that the target's agent or network thread serves. None
//! needs the target's program. Files are listed from the bottom up.

mod layout;

mod operator;

mod control;

mod regions;

mod access;

mod exposure;

mod refusals;

mod desk;

mod hub;

mod target;

mod family;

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
pub use create::{Backing, Gather, Words};
pub use dynamic::MemoryHandle;
pub use epochs::Lock;
pub use handle::Window;
pub use hub::Hub;
pub use layout::Layout;
pub use operator::{Class, Element, Function, Kernel, Kernels, Operator, kernel};
pub use transfer::{Buffer, Transfer};
