//! A libfabric endpoint, as a [`Worker`].
//!
//! libfabric refuses an operation with `FI_EAGAIN` while it connects or while its queues are full. Such operations wait
//! here, in a queue for each peer, so that one slow peer holds up no other. Messages are sent from and received into
//! buffers of this worker, which are registered once.

use super::api::*;
use super::domain::{OpenDomain, descriptor_of};
use crate::error::{Result, cannot};
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::os::mapping::Mapping;
use crate::transport::hooks::{self, check_descriptors, enter};
use crate::transport::{
    Abilities, Endpoint, LocalKey, Reach, Registration, RemoteAddress, RemoteKey, Ticket, Worker,
    WorkerEvent,
};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

/// The bytes of all receive buffers. The provider keeps or retries the messages that find none.
const RECEIVE_BYTES: usize = 1 << 20;
/// The send buffers, and how many operations of one peer libfabric may have before a message to that peer waits.
const SEND_BUFFERS: usize = 64;
const PEER_SHARE: usize = SEND_BUFFERS / 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// A send from the caller's bytes, which becomes a `BufferedSend` once they have been copied.
    Send,
    BufferedSend,
    Receive,
    Put,
    Get,
}

/// An operation that waits here, or that libfabric has. It stays at one address meanwhile.
#[repr(C)]
struct Operation {
    /// The provider's own space: `struct fi_context2`.
    context: [usize; 8],
    kind: Kind,
    local: libc::iovec,
    key: Option<LocalKey>,
    /// The index of the peer, and the remote bytes of a put or a get.
    peer: usize,
    remote: RmaIov,
    ticket: Ticket,
}

impl Operation {
    fn new(kind: Kind, local: Bytes<Read>, key: Option<LocalKey>) -> Box<Self> {
        let remote = RmaIov { addr: 0, len: local.len(), key: 0 };
        let local = libc::iovec { iov_base: local.start().cast(), iov_len: local.len() };
        Box::new(Self {
            context: [0; _],
            kind,
            local,
            key,
            peer: 0,
            remote,
            ticket: Ticket::COMPLETE,
        })
    }
}

#[derive(Default)]
struct Peer {
    /// Its `fi_addr_t`.
    address: u64,
    waiting: VecDeque<Box<Operation>>,
    /// How many of its operations libfabric has, and the flushes that wait for all of them.
    posted: usize,
    flushes: Vec<Ticket>,
}

pub struct OfiWorker {
    domain: OpenDomain,
    abilities: Abilities,
    peers: Vec<Peer>,
    by_address: BTreeMap<Vec<u8>, usize>,
    /// The peers that have waiting operations or flushes.
    backlog: BTreeSet<usize>,
    /// The key of all message buffers, the free send buffers, and the receives that have still to be posted.
    buffer_key: Option<LocalKey>,
    send_buffers: Vec<*mut u8>,
    receives: VecDeque<Box<Operation>>,
    /// The operations that are not known to be complete, each with its error if it has failed.
    tickets: BTreeMap<Ticket, c_int>,
    last_ticket: u64,
    lost: Vec<WorkerEvent>,
}

// SAFETY: under `FI_THREAD_DOMAIN` threads may take turns on a domain, and this worker has its own.
unsafe impl Send for OfiWorker {}

impl OfiWorker {
    pub fn new(mut domain: OpenDomain, abilities: Abilities) -> Result<Self> {
        let len = abilities.max_message;
        let all = Mapping::leaked_for_device(SEND_BUFFERS * len + RECEIVE_BYTES)
            .map_err(cannot("map a buffer for the network"))?;
        // SAFETY: the pages are never unmapped.
        let buffer_key = Some(unsafe { domain.register(all, Reach::Local) }?.local_key);
        let mut buffers = (0..all.len() / len).map(|index| all.part(index * len, len));
        let send_buffers =
            buffers.by_ref().take(SEND_BUFFERS).map(|buffer| buffer.start()).collect();
        let receives = buffers
            .map(|buffer| Operation::new(Kind::Receive, buffer.readable(), buffer_key))
            .collect();
        let (peers, by_address, backlog, tickets, lost) = Default::default();
        let mut worker = Self {
            domain,
            abilities,
            peers,
            by_address,
            backlog,
            buffer_key,
            send_buffers,
            receives,
            tickets,
            last_ticket: 0,
            lost,
        };
        worker.post_receives().map(|()| worker)
    }

    fn new_ticket(&mut self) -> Ticket {
        self.last_ticket += 1;
        self.tickets.insert(Ticket(self.last_ticket), 0);
        Ticket(self.last_ticket)
    }

    /// Gives an operation to libfabric. If that refuses, this returns the operation and the negated error.
    fn post(&mut self, operation: Box<Operation>) -> Result<(), (Box<Operation>, isize)> {
        let (ep, addr) =
            (self.domain.ep, self.peers.get(operation.peer).map_or(0, |peer| peer.address));
        // A NIC acknowledges a message at no cost. Over TCP that would take another message, and the kernel
        // delivers what is in a socket anyway.
        let send_completion =
            if self.abilities.is_rdma { FI_TRANSMIT_COMPLETE } else { FI_INJECT_COMPLETE };
        let operation = Box::into_raw(operation);
        // SAFETY: the buffer and its key last until the operation completes, by the promise of whoever started it. On
        // success libfabric owns the operation until then.
        unsafe {
            let (msg_iov, desc, context) =
                (&raw const (*operation).local, &descriptor_of((*operation).key), operation.cast());
            let rma_iov = &raw const (*operation).remote;
            let rma = MsgRma {
                msg_iov,
                desc,
                iov_count: 1,
                addr,
                rma_iov,
                rma_iov_count: 1,
                context,
                data: 0,
            };
            let status = match (*operation).kind {
                Kind::Receive => ((*ep).msg.recv)(
                    ep,
                    (*msg_iov).iov_base.cast(),
                    (*msg_iov).iov_len,
                    *desc,
                    FI_ADDR_UNSPEC,
                    context,
                ),
                Kind::Put => ((*ep).rma.writemsg)(ep, &rma, FI_COMPLETION | FI_DELIVERY_COMPLETE),
                Kind::Get => ((*ep).rma.readmsg)(ep, &rma, FI_COMPLETION),
                Kind::Send | Kind::BufferedSend => ((*ep).msg.sendmsg)(
                    ep,
                    &Msg { msg_iov, desc, iov_count: 1, addr, context, data: 0 },
                    FI_COMPLETION | send_completion,
                ),
            };
            if status == 0 { Ok(()) } else { Err((Box::from_raw(operation), status)) }
        }
    }

    fn post_receives(&mut self) -> Result<()> {
        while let Some(receive) = self.receives.pop_front() {
            if let Err((receive, status)) = self.post(receive) {
                self.receives.push_front(receive);
                return self
                    .domain
                    .api
                    .check("receive", if status == -FI_EAGAIN { 0 } else { status as c_int });
            }
        }
        Ok(())
    }

    /// Posts a peer's waiting operations, as far as libfabric takes them. Returns whether it took any.
    fn post_waiting(&mut self, index: usize) -> bool {
        let mut has_moved = false;
        while let Some(mut operation) = self.peers[index].waiting.pop_front() {
            let (source, ticket, is_send) =
                (operation.local.iov_base, operation.ticket, operation.kind == Kind::Send);
            if is_send {
                let has_share = self.peers[index].posted < PEER_SHARE;
                let Some(buffer) = self.send_buffers.pop_if(|_| has_share) else {
                    self.peers[index].waiting.push_front(operation);
                    break;
                };
                // SAFETY: the message lasts until its ticket is complete, and fits the buffer, which is free.
                unsafe { buffer.copy_from_nonoverlapping(source.cast(), operation.local.iov_len) };
                (operation.kind, operation.local.iov_base) = (Kind::BufferedSend, buffer.cast());
            }
            match self.post(operation) {
                Ok(()) if is_send => _ = self.tickets.remove(&ticket),
                Ok(()) => {}
                Err((mut operation, status)) if status == -FI_EAGAIN => {
                    if is_send {
                        self.send_buffers
                            .push(std::mem::replace(&mut operation.local.iov_base, source).cast());
                        operation.kind = Kind::Send;
                    }
                    self.peers[index].waiting.push_front(operation);
                    break;
                }
                Err((operation, status)) => {
                    self.finish(&operation, -status as c_int);
                    continue;
                }
            }
            self.peers[index].posted += 1;
            has_moved = true;
        }
        let peer = &mut self.peers[index];
        if peer.waiting.is_empty() && peer.posted == 0 {
            peer.flushes.drain(..).for_each(|flush| _ = self.tickets.remove(&flush));
        }
        if peer.waiting.is_empty() && peer.flushes.is_empty() {
            self.backlog.remove(&index);
        } else {
            self.backlog.insert(index);
        }
        has_moved
    }

    /// Notes the end of a send, put or get. `error` is 0 if it has succeeded.
    fn finish(&mut self, operation: &Operation, error: c_int) {
        self.send_buffers.extend(
            (operation.kind == Kind::BufferedSend).then_some(operation.local.iov_base.cast()),
        );
        if error == 0 {
            self.tickets.remove(&operation.ticket);
        } else {
            self.tickets.entry(operation.ticket).and_modify(|outcome| *outcome = error);
            self.lost
                .push(WorkerEvent::Lost(Endpoint(operation.peer), self.domain.api.explain(error)));
        }
    }

    fn start(&mut self, Endpoint(peer): Endpoint, mut operation: Box<Operation>) -> Result<Ticket> {
        let ticket = self.new_ticket();
        (operation.peer, operation.ticket) = (peer, ticket);
        self.peers[peer].waiting.push_back(operation);
        enter(|| self.post_waiting(peer));
        Ok(if self.test(ticket)? { Ticket::COMPLETE } else { ticket })
    }

    fn start_rma(
        &mut self,
        kind: Kind,
        (to, remote): (Endpoint, RemoteAddress),
        local: Bytes<Read>,
        key: Option<LocalKey>,
    ) -> Result<Ticket> {
        let mut operation = Operation::new(kind, local, key);
        (operation.remote.addr, operation.remote.key) = (remote.address, remote.key.0 as u64);
        self.start(to, operation)
    }

    /// Takes a completion of `len` bytes.
    ///
    /// # Safety
    /// `context` is null, or is an operation that [`Self::post`] has given to libfabric.
    unsafe fn complete(
        &mut self,
        context: Pointer,
        len: usize,
        error: c_int,
        events: &mut Vec<WorkerEvent>,
    ) {
        // The error of an injected message belongs to no operation. The peer's silence then shows it.
        if context.is_null() {
            return;
        }
        // SAFETY: the caller's promise.
        let operation = unsafe { Box::from_raw(context.cast::<Operation>()) };
        if operation.kind != Kind::Receive {
            self.peers[operation.peer].posted -= 1;
            return self.finish(&operation, error);
        } else if error == 0 && len > 0 {
            // SAFETY: libfabric has written that many bytes of the buffer.
            events.push(WorkerEvent::Message(
                unsafe { std::slice::from_raw_parts(operation.local.iov_base.cast(), len) }.into(),
            ));
        }
        self.receives.push_back(operation);
    }

    /// Reads the completion queue, which also drives the provider. Returns whether it held anything.
    fn read_completions(&mut self, events: &mut Vec<WorkerEvent>) -> Result<bool> {
        let (cq, mut entries, mut error) =
            (self.domain.cq, [MaybeUninit::<CqEntry>::uninit(); 32], CqError::default());
        // SAFETY: libfabric fills as many entries as it says, each with a context that it was given.
        unsafe {
            match ((*cq).ops.read)(cq, entries.as_mut_ptr().cast(), entries.len()) {
                count if count == -FI_EAGAIN || count == 0 => return Ok(false),
                count if count == -FI_EAVAIL => {
                    if ((*cq).ops.readerr)(cq, &mut error, 0) == 1 {
                        self.complete(
                            std::ptr::with_exposed_provenance_mut(error.op_context),
                            0,
                            error.err.abs().max(1),
                            events,
                        );
                    }
                }
                count => {
                    self.domain.api.check("poll", count as c_int)?;
                    for entry in &entries[..count as usize] {
                        self.complete(
                            entry.assume_init().op_context,
                            entry.assume_init().len,
                            0,
                            events,
                        );
                    }
                }
            }
        }
        Ok(true)
    }
}

impl Worker for OfiWorker {
    fn address(&mut self) -> Result<Vec<u8>> {
        self.domain.address()
    }

    unsafe fn connect(&mut self, address: &[u8]) -> Result<Endpoint> {
        let name =
            &address[..address.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
        if !self.by_address.contains_key(name) {
            check_descriptors()?;
            // SAFETY: the caller's promise.
            let address = unsafe { self.domain.insert(address) }?;
            self.peers.push(Peer { address, ..Peer::default() });
            self.by_address.insert(name.into(), self.peers.len() - 1);
        }
        Ok(Endpoint(self.by_address[name]))
    }

    unsafe fn register(&mut self, bytes: Bytes<Write>, reach: Reach) -> Result<Registration> {
        // SAFETY: the caller's promise.
        unsafe { self.domain.register(bytes, reach) }
    }

    unsafe fn deregister(&mut self, registration: Registration) {
        // SAFETY: the caller's promise.
        unsafe { self.domain.deregister(registration) }
    }

    unsafe fn send(&mut self, to: Endpoint, message: &[u8]) -> Result<Ticket> {
        assert!(message.len() <= self.abilities.max_message);
        // An injected message has no completion, which a flush needs on a NIC and not on a socket.
        if !self.abilities.is_rdma && message.len() <= self.domain.inject_size {
            let (ep, peer) = (self.domain.ep, self.peers[to.0].address);
            // SAFETY: libfabric copies the message during the call.
            if enter(|| unsafe { ((*ep).msg.inject)(ep, message.as_ptr(), message.len(), peer) })
                == 0
            {
                return Ok(Ticket::COMPLETE);
            }
        }
        self.start(to, Operation::new(Kind::Send, Bytes::of(message), self.buffer_key))
    }

    unsafe fn put(
        &mut self,
        to: (Endpoint, RemoteAddress),
        source: Bytes<Read>,
        local: Option<LocalKey>,
    ) -> Result<Ticket> {
        self.start_rma(Kind::Put, to, source, local)
    }

    unsafe fn get(
        &mut self,
        from: (Endpoint, RemoteAddress),
        dest: Bytes<Write>,
        local: Option<LocalKey>,
    ) -> Result<Ticket> {
        self.start_rma(Kind::Get, from, dest.readable(), local)
    }

    fn flush(&mut self, Endpoint(peer): Endpoint) -> Result<Ticket> {
        let ticket = self.new_ticket();
        self.peers[peer].flushes.push(ticket);
        self.backlog.insert(peer);
        Ok(ticket)
    }

    fn test(&mut self, ticket: Ticket) -> Result<bool> {
        match self.tickets.get(&ticket) {
            None => Ok(true),
            Some(0) => Ok(false),
            Some(&error) => {
                self.tickets.remove(&ticket);
                self.domain.api.check("reach it", -error).map(|()| true)
            }
        }
    }

    unsafe fn unpack_key(&mut self, _: Endpoint, packed: &[u8]) -> Result<RemoteKey> {
        Ok(RemoteKey(usize::from_le_bytes(*packed.first_chunk().expect("it is a whole key"))))
    }

    unsafe fn release_key(&mut self, _: RemoteKey) {}

    fn progress(&mut self, events: &mut Vec<WorkerEvent>) -> Result<bool> {
        let has_moved = enter(|| {
            let mut has_moved = self.read_completions(events)?;
            self.post_receives()?;
            for peer in std::mem::take(&mut self.backlog) {
                has_moved |= self.post_waiting(peer);
            }
            Ok::<_, crate::error::Error>(has_moved)
        })?;
        events.append(&mut self.lost);
        if hooks::has_run_out() {
            check_descriptors()?;
        }
        Ok(has_moved)
    }

    fn descriptor(&mut self) -> Result<Option<BorrowedFd<'static>>> {
        Ok(self.domain.descriptor)
    }

    fn arm(&mut self) -> bool {
        self.domain.arm()
    }
}
