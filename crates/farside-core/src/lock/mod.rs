//! Distributed locks. A lock is one symmetric word of 64 bits, which starts as zero on every PE.
//!
//! A job on one node uses a ticket lock, and any other job a queue, whose waiters read only their
//! own memory.

pub mod queue;
pub mod queued;
mod routed;
mod ticket;

pub use routed::RoutedLock;
pub use ticket::Lock;
