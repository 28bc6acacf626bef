//! Safe one-sided communication between the processes (PEs) of a parallel program.
//!
//! Every PE runs the same program. Together they allocate *symmetric* objects, of which each PE has
//! its own copy, and any PE can then read or write any copy without its owner's help.
//!
//! ```
//! use farside::{SignalOp, op};
//!
//! fn main() -> farside::Result<()> {
//!     farside::run(|job| {
//!         let (inbox, arrived) = (job.array::<usize>(1)?, job.signal()?);
//!         let next = (job.pe() + 1) % job.pes();
//!         inbox.on(next).put_with_signal(0, &[job.pe()], &arrived, SignalOp::Add(1));
//!         arrived.wait_for(1);
//!
//!         let total = job.world().reduce_value(inbox.own().at(0).get(), op::sum)?;
//!         assert_eq!(total, (0..job.pes()).sum());
//!         Ok(())
//!     })
//! }
//! ```
//!
//! Started alone, a program is one PE. `oshrun -n 4 PROGRAM` makes it four.
//!
//! | To | Use |
//! |---|---|
//! | Start, and allocate | [`run`](run()), [`Job`], [`UniqueId`] |
//! | Read and write a peer's memory | [`Array`], [`Cell`], [`Remote`], [`RemoteCell`], [`nonblocking`] |
//! | Compute on a Rust slice | [`Job::local`], [`Job::channel`], [`Team::reduce_slice`], [`Team::alltoallv`] |
//! | Send many small items to any PEs | [`Team::mailboxes`], [`Mailbox`], [`DistributedArray`] |
//! | Tell a peer that data is there | [`Signal`] |
//! | Work together | [`Team`], [`Lock`], [`Context`] |
//! | Communicate in the background | [`Scope`], [`Request`], [`GetRequest`], [`Plan`] |
//! | Expose memory of any length, as MPI does | [`window`] |
//! | Communicate from a CUDA stream | `cuda`, with the feature of that name |
//! | Test on several PEs | [`test()`] |
//!
//! # Collective calls
//!
//! A *collective* call must be made by every PE of the job or the team, in the same order and with
//! the same lengths. A PE that finds a peer in a different call gets [`ErrorKind::OutOfStep`]. Two
//! mismatches go undetected: the root of a small broadcast does not check its peers, and a blocking
//! call is never compared with a nonblocking one.
//!
//! # Races
//!
//! Symmetric memory holds plain data ([`Pod`]), and is available as a Rust slice only while no peer
//! can access it. So a program with a missing signal or barrier may read stale or mixed values, but
//! nothing worse happens.
//!
//! # Failures
//!
//! A PE number or an index that is out of range causes a panic, as it does for a slice. Only
//! windows and CUDA streams return an error instead. In a job of several PEs, a panic on any thread
//! ends the whole job, with the panic's message and status 101. Waiting for a PE that has exited
//! ends the job with status 1.

mod array;
mod atomic_op;
mod block;
mod bounds;
mod channel;
mod collective;
mod context;
#[cfg(feature = "cuda")]
pub mod cuda;
mod deferred;
mod distributed;
mod element;
mod error;
mod get_request;
mod inspect;
mod job;
mod location;
mod lock;
mod mailbox;
mod number;
pub mod op;
mod panic;
mod plan;
mod remote;
mod request;
mod run;
mod scope;
mod signal;
mod slice;
mod staged;
mod staging;
mod strides;
mod team;
mod testing;
mod unique_id;
pub mod window;

pub use array::{Array, Cell};
pub use atomic_op::AtomicOp;
pub use bytemuck::{Pod, Zeroable};
pub use channel::{Message, Receiver, Sender};
pub use context::{Context, Private, Shared};
pub use distributed::{DistributedArray, Distribution};
pub use element::RemoteCell;
pub use error::{Error, ErrorKind, Result};
pub use get_request::GetRequest;
pub use job::Job;
pub use lock::{Lock, LockGuard};
pub use mailbox::{Mailbox, Mailboxes};
pub use number::{Atomic, AtomicFloat, AtomicInteger, Number};
pub use plan::Plan;
pub use remote::Remote;
pub use request::Request;
pub use run::{pe, pes, run};
pub use scope::{Scope, nonblocking};
pub use signal::{Signal, SignalOp};
pub use slice::Slice;
pub use strides::Strides;
pub use team::Team;
pub use testing::test;
pub use unique_id::UniqueId;

/// Runs the manual's examples.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
#[doc = include_str!("../../../docs/mailboxes.md")]
struct Manual;
