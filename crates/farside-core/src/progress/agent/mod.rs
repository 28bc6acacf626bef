//! Work that goes on without its owner: queues of orders, requests, and the agent that runs them.
//!
//! Whoever has time advances a queue: the thread that starts an order, one that waits for anything,
//! or the agent's thread. Only the last is needed for progress, and the others spare a wake-up.

#[cfg(all(test, loom))]
mod models;
mod primitives;
mod queue;
mod request;
mod task;
mod thread;

pub use queue::{Executor, Queue, Stop};
pub use request::{Outcome, Request};
pub use task::Effort;
pub use thread::Agent;
