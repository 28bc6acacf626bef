//! Waiting, and the work that goes on while a thread waits or the program computes.

pub mod agent;
pub mod described;
mod liveness;
pub mod node_table;
pub mod poll_list;
pub mod polling_mutex;
pub mod subject;
pub mod waiter;
