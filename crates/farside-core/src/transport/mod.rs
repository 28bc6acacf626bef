//! How bytes reach another PE. On a node that is a load, a store or a copy ([`shm`], [`large`]).
//! Between nodes it is the job of a back end, which implements [`Transport`] and [`Worker`].
//!
//! A back end is small: it connects, registers memory, sends an active message, puts, gets, and
//! reports completion. It promises no order among any of these, and has no atomics. Batching,
//! ordering, flow control and failure detection are in `protocol`, once for all back ends.

#[cfg(all(test, not(loom)))]
mod conformance;
mod hooks;
pub mod large;
pub mod ofi;
pub mod pinning;
pub mod selection;
pub mod shm;
#[cfg(all(test, not(loom)))]
pub mod simulated;
pub mod startup;
pub mod ucx;

use crate::error::Result;
use crate::kernel::bytes::{Bytes, Read, Write};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::time::Instant;

/// How the origin learns that a put is visible at its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PutCompletion {
    /// The put's own completion says so.
    Arrived,
    /// The put's completion only frees its source. A later [`Worker::flush`] says so.
    Flush,
    /// A flush says only that the target's NIC has the data, so a message through another NIC could still pass
    /// it. A get through the same endpoint after the flush makes that NIC finish its writes.
    FlushAndGet,
}

/// What a back end can do, and what suits it.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    /// Whether the target's NIC serves puts and gets. Their local buffers must then be registered too.
    /// Otherwise the back end emulates them with messages.
    pub is_rdma: bool,
    /// The longest put or get that may travel inside an active message. It is at most 32 KiB.
    pub eager_limit: usize,
    /// The length at which a batch of records is worth sending.
    pub batch_size: usize,
    /// The longest active message. The protocol cuts a longer batch up.
    pub max_message: usize,
    pub put_completion: PutCompletion,
    /// Whether the library may use it from threads of its own. A simulation must not, since the
    /// system's scheduler would then decide the order of events.
    pub allows_threads: bool,
}

/// A connection from one worker to another. A worker may give the same one for two connections to one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint(pub usize);

/// The right to reach some registered memory through one endpoint.
#[derive(Clone, Copy)]
pub struct RemoteKey(usize);

/// A byte of a peer's registered memory.
#[derive(Clone, Copy)]
pub struct RemoteAddress {
    pub address: u64,
    pub key: RemoteKey,
}

impl RemoteAddress {
    /// The byte that lies `skip` bytes further on.
    pub fn plus(self, skip: u64) -> Self {
        Self { address: self.address + skip, ..self }
    }
}

/// Names a registration to the worker that made it, for the local buffer of a put or a get.
#[derive(Clone, Copy)]
pub struct LocalKey(usize);

/// Who uses some registered memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// Only the worker's own puts and gets.
    Local,
    /// Peers too.
    Remote,
}

/// Memory that a worker has registered.
pub struct Registration {
    /// What a peer gives to [`Worker::unpack_key`]. It is not empty if peers may reach the memory.
    pub packed_key: Vec<u8>,
    /// The address by which peers name the first byte. Some networks count from 0.
    pub base: u64,
    pub local_key: LocalKey,
    /// Where the memory is in this process.
    addresses: Range<usize>,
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

    /// The library and the protocol, which must be the same on all PEs.
    fn kind(&self) -> String;

    /// The library's version and the devices that it uses, for people to read.
    fn describe(&self) -> String;

    /// Makes a worker that shares no lock with the others.
    fn new_worker(&self) -> Result<Box<dyn Worker>>;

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

    /// Registers `bytes`. RDMA hardware pins the pages.
    ///
    /// # Safety
    /// The same pages stay mapped there until [`Self::deregister`].
    unsafe fn register(&mut self, bytes: Bytes<Write>, reach: Reach) -> Result<Registration>;

    /// Ends a registration, and unpins its pages.
    ///
    /// # Safety
    /// This worker made it, and no operation of any PE is using it or will use it.
    unsafe fn deregister(&mut self, registration: Registration);

    /// Starts to send an active message, of 1 to [`Abilities::max_message`] bytes.
    ///
    /// # Safety
    /// `message` stays as it is until the send is complete.
    unsafe fn send(&mut self, to: Endpoint, message: &[u8]) -> Result<Ticket>;

    /// Starts a put. The target's worker has connected to this one before, as EFA requires.
    ///
    /// # Safety
    /// `source` lasts until the put is complete. The remote key was unpacked for this endpoint, and covers
    /// as many bytes. With [`Abilities::is_rdma`], `local` is the key of a registration that covers `source`.
    unsafe fn put(
        &mut self,
        to: (Endpoint, RemoteAddress),
        source: Bytes<Read>,
        local: Option<LocalKey>,
    ) -> Result<Ticket>;

    /// Starts a get.
    ///
    /// # Safety
    /// As for [`Self::put`].
    unsafe fn get(
        &mut self,
        from: (Endpoint, RemoteAddress),
        dest: Bytes<Write>,
        local: Option<LocalKey>,
    ) -> Result<Ticket>;

    /// Starts an operation that completes when the endpoint's earlier puts have reached the target's NIC, and
    /// its earlier messages would arrive even if this process exited.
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
