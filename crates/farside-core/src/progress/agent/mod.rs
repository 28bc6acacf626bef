//! Work that goes on without its owner: queues of work items, requests, and the agent that runs
//! them. A work item is, for example, one nonblocking collective call or some runs of a plan.
//!
//! Three kinds of thread advance a queue: the thread that starts an item, any thread that is
//! waiting inside the library, and the agent's thread. The agent's thread alone guarantees
//! progress. The other two save the cost of waking it.

mod any_queue;
#[cfg(all(test, loom))]
mod models;
mod primitives;
mod queue;
mod request;
mod thread;

pub use any_queue::Effort;
pub use queue::{Executor, Queue, WorkStatus};
pub use request::{Outcome, Request};
pub use thread::Agent;
