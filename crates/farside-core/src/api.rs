//! All that the other crates may import from the engine. Every other module is private.

pub use crate::error::{Error, Fault, Result};
pub use crate::pe::{Locality, Pe, PeSet, name_pes};
/// The environment variables.
pub mod config {
    pub use crate::config::*;
}
/// The fixed limits.
pub mod limits {
    pub use crate::limits::*;
}

/// The version of Farside.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

// Starting and ending a job.
pub use crate::bootstrap::wire as pmi;
pub use crate::bootstrap::{
    Exchange, Launcher, UniqueId, expected_pe, pass_job_to, serve_rendezvous,
};
pub use crate::engine::{DELIVERY, Engine};
/// The one engine of a process: joining and leaving the job, fork, exit and abort.
pub mod process {
    pub use crate::process::*;
}
pub use crate::protocol::{JobPhase, Pending};
pub use crate::transport::selection::explain as explain_network;

// Memory.
pub use crate::heap::{Heap, Purpose};
pub use crate::kernel::accumulate::Opcode;
pub use crate::kernel::bytes::{Access, Bytes, Read, Write};
pub use crate::kernel::strided::Blocks;
pub use crate::memory::Offset;
pub use crate::memory::allocator::Allocator;
pub use crate::memory::map::{AddressMap, MapRegion};
pub use crate::memory::pool::{MAX_POOL_ALIGN, PoolOffset};
pub use crate::memory::regions::{Region, RegionId, VectorOp, doubling_segment};
pub use crate::memory::symmetric::Span;

// Puts, gets, atomics and signals.
pub use crate::context::batch::Batch;
pub use crate::context::indirect::{IndirectMemory, IndirectRegion};
pub use crate::context::route::{
    Fetch, LoadInto, NonFetching, Nonblocking, Route, Routed, StreamTarget, UntypedAtomic,
};
pub use crate::context::{Context, aligned};
pub use crate::protocol::stream::{Action, Outstanding, Returns, Stream};

pub use crate::sync::atomic::{Integer, Scalar, Update};
pub use crate::transport::shm::{
    Atomic, Get, Load, Operation, Put, Signal, Store, Strided, Swap, bits, complete_writes,
    order_writes, put_signal,
};

// Waits and locks.
pub use crate::context::watch::{Comparison, Conditions, wait_until};
pub use crate::lock::{Lock, RoutedLock};
pub use crate::progress::described::described;
pub use crate::progress::subject::{Namer, Subject, describe_words};
pub use crate::progress::waiter::{Awaited, Wait};

// Teams and collectives.
/// Blocking collectives.
pub mod collective {
    pub use crate::collective::*;
}
pub use crate::kernel::half::{Bfloat16, Half};
pub use crate::kernel::reduce::{
    Arithmetic, Compiled, Elementwise, Fold, Ordered, ReduceKind, Vectors,
};
pub use crate::schedule::CollectiveOp;
pub use crate::team::Team;
pub use crate::team::call::{BoxedFold, CollectiveCall, Strides, Value};
pub use crate::team::rounds::{Member, prepare};
pub use crate::team::tag::{Kind, Tag};

// Plans, and other work for the agent.
pub use crate::plan::{Plan, Starter, Step, Target};
pub use crate::progress::agent::{Agent, Effort, Executor, Outcome, Queue, Request, WorkStatus};
pub use crate::sync::request_ring::RequestRing;

/// MPI's windows.
pub mod window {
    pub use crate::window::*;
}

/// Mailboxes.
pub mod mailbox {
    pub use crate::mailbox::*;
}

// The checker and the tracer.
pub use crate::code::{CodeReader, LoadUse};
pub use crate::hang::RunningJob;
pub use crate::inspect::trace::{is_log, log as trace_log};
pub use crate::inspect::{CallGuard, Inspector};
pub use crate::site::{Caller, Site};

// The process and the machine.
pub use crate::kernel::hash::digest;
pub use crate::os::cross_memory::is_readable;
pub use crate::os::file::SharedFile;
pub use crate::os::mapping::page_size;
pub use crate::os::procfs::ancestors;
pub use crate::os::stdio::{await_reader, flush, flush_and_exit, handler_of, say};
pub use crate::os::threads::{LibraryThread, starting_host};
pub use crate::os::{cancellation, clock, descriptor, library, stack, unwind};
pub use crate::sync::event_count::EventCount;
pub use crate::sync::hint::cold_path;
pub use crate::sync::lock;
pub use crate::topology::capacity::{address_space_left, available_memory, total_memory};
pub use crate::topology::cpus;
