//! How bytes reach another PE. On a node that is a load, a store or a copy ([`shm`], [`large`]).
//! Between nodes it is the job of a back end, which implements [`Transport`] and [`Worker`].
//!
//! A back end is small: it connects, registers memory, sends an active message, puts, gets, and
//! reports completion. It promises no order among any of these, and has no atomics. Batching,
//! ordering, flow control and failure detection are in `protocol`, once for all back ends.

#[cfg(all(test, not(loom)))]
mod conformance;
pub mod large;
pub mod shm;
#[cfg(all(test, not(loom)))]
pub mod simulated;
pub mod ucx;

use crate::error::Result;
use crate::kernel::bytes::{Bytes, Read, Write};
use std::os::fd::BorrowedFd;
use std::time::Instant;

/// What a back end can do, and what suits it.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    /// The longest put or get that should travel inside an active message. Longer ones use RMA.
    /// It is at most 32 KiB.
    pub eager_limit: usize,
    /// The length at which a batch of records is worth sending.
    pub batch_size: usize,
    /// Whether a completed put has arrived at its target. Otherwise it has only freed its source,
    /// and [`Worker::flush`] tells when it has arrived.
    pub completes_puts_remotely: bool,
    /// Whether the library may use it from threads of its own. A simulation must not, since the
    /// system's scheduler would then decide the order of events.
    pub allows_threads: bool,
}

/// A connection from one worker to another. A worker numbers its endpoints from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint(pub usize);

/// The right to reach some registered memory through one endpoint.
#[derive(Clone, Copy)]
pub struct RemoteKey(usize);

/// Memory that peers can put to and get from.
pub struct Registration {
    /// What a peer gives to [`Worker::unpack_key`]. It is not empty.
    pub packed_key: Vec<u8>,
    handle: usize,
}

/// A send, put, get or flush that a worker has started.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

impl Ticket {
    /// Stands for any operation that completed as it was started.
    pub const COMPLETE: Self = Self(0);
}

/// What [`Worker::progress`] has found.
pub enum WorkerEvent {
    /// An active message has arrived.
    Message(Vec<u8>),
    /// An endpoint has failed, for this reason.
    Lost(Endpoint, String),
}

/// One process's access to a network.
pub trait Transport: Send + Sync {
    /// They never change.
    fn abilities(&self) -> Abilities;

    /// Makes a worker that shares no lock with the others.
    fn new_worker(&self) -> Result<Box<dyn Worker>>;

    /// Lets peers put to and get from `bytes`, through any worker. RDMA hardware pins the pages.
    ///
    /// # Safety
    /// The same pages stay mapped there until [`Self::deregister`].
    unsafe fn register(&self, bytes: Bytes<Write>) -> Result<Registration>;

    /// Ends a registration.
    ///
    /// # Safety
    /// This transport made it, and no peer is using its key or will use it.
    unsafe fn deregister(&self, registration: Registration);

    /// Fails if the process has taken away something that the back end needs, such as a descriptor.
    fn check_health(&self) -> Result<()> {
        Ok(())
    }

    /// Turns the back end's own warnings off or on. They are off while peers are expected to exit.
    fn set_silent(&self, _is_silent: bool) {}

    /// The clock by which the protocol measures its pauses and timeouts.
    fn now(&self) -> Instant {
        Instant::now()
    }
}

/// A set of endpoints, and the operations on them. One thread at a time uses it.
pub trait Worker: Send {
    /// What other workers need in order to connect to this one.
    fn address(&mut self) -> Result<Vec<u8>>;

    /// Starts to connect. The endpoint can be used at once.
    ///
    /// # Safety
    /// `address` came from [`Self::address`] of this back end, and may have zeros appended.
    unsafe fn connect(&mut self, address: &[u8]) -> Result<Endpoint>;

    /// Starts to send an active message, which is not empty.
    ///
    /// # Safety
    /// `message` stays as it is until the send is complete.
    unsafe fn send(&mut self, to: Endpoint, message: &[u8]) -> Result<Ticket>;

    /// Starts a put.
    ///
    /// # Safety
    /// `source` lasts until the put is complete. `key` was unpacked for this endpoint, and covers
    /// as many bytes at `address`.
    unsafe fn put(
        &mut self,
        to: Endpoint,
        address: u64,
        key: RemoteKey,
        source: Bytes<Read>,
    ) -> Result<Ticket>;

    /// Starts a get.
    ///
    /// # Safety
    /// As for [`Self::put`].
    unsafe fn get(
        &mut self,
        from: Endpoint,
        address: u64,
        key: RemoteKey,
        dest: Bytes<Write>,
    ) -> Result<Ticket>;

    /// Starts an operation that completes when the endpoint's earlier puts have arrived.
    fn flush(&mut self, endpoint: Endpoint) -> Result<Ticket>;

    /// Whether an operation is complete. It reports a failure only once. A complete send or put has freed its
    /// buffer, and may need more calls of [`Self::progress`] in order to arrive.
    fn test(&mut self, ticket: Ticket) -> Result<bool>;

    /// Readies a peer's key for use on `endpoint`.
    ///
    /// # Safety
    /// `packed` is that of a [`Registration`] of the process at the endpoint's other end.
    unsafe fn unpack_key(&mut self, endpoint: Endpoint, packed: &[u8]) -> Result<RemoteKey>;

    /// Frees a key.
    ///
    /// # Safety
    /// This worker unpacked it, and no operation is using it or will use it.
    unsafe fn release_key(&mut self, key: RemoteKey);

    /// Advances all operations, adds what has happened to `events`, and returns whether anything did.
    fn progress(&mut self, events: &mut Vec<WorkerEvent>) -> Result<bool>;

    /// A descriptor that becomes readable when there is work after [`Self::arm`], if the back end
    /// has one. It stays open as long as the process runs.
    fn descriptor(&mut self) -> Result<Option<BorrowedFd<'static>>> {
        Ok(None)
    }

    /// Asks to be woken through the descriptor. Returns false if there is work to do first.
    fn arm(&mut self) -> bool {
        true
    }
}
