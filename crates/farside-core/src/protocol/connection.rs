//! A connection: what one stream of this PE has outstanding on one other PE.
//!
//! Records travel in batches, and the target performs them in order. Large transfers go beside them as
//! RMA, in no order. So the connection counts how many of each kind have been issued and how many are
//! complete, and ordering one kind after the other means waiting for a counter.

use super::wire::{HEADER, Header, Record, Selector};
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::memory::regions::RegionId;
use crate::pe::Pe;
use crate::transport::{Endpoint, RemoteKey, Ticket, Worker};
use std::collections::VecDeque;

/// Flow control. The origin limits itself, and the target grants nothing: once a connection has this many bytes
/// of unfinished sends and awaited replies, it is *out of credit*, and new operations wait.
const CREDIT: usize = 256 << 10;
/// The same limit for the bytes of RMA that the back end is working on, for one connection and for a whole worker.
/// A back end that emulates RMA holds a copy of them. Further operations queue in the connection.
pub const RMA_CREDIT: usize = 4 << 20;
const RMA_TOTAL: usize = 4 * RMA_CREDIT;
/// What a send, a request or an RMA operation costs in credit, besides its data.
const OVERHEAD: usize = 64;

/// What is to be done with the reply to a request.
pub enum OnReply {
    /// Copy it to these bytes, which last until then.
    Fill(Bytes<'static, Write>),
    /// Keep it as the key for this offset of this region.
    LearnKey(RegionId, u64),
}

impl OnReply {
    fn cost(&self) -> usize {
        OVERHEAD + if let Self::Fill(dest) = self { dest.len() } else { 0 }
    }
}

/// An RMA operation. Its local bytes last until it is complete, and its key covers its remote address.
pub enum Rma {
    Put(u64, RemoteKey, Bytes<'static, Read>),
    Get(u64, RemoteKey, Bytes<'static, Write>),
    /// Marks remote completion: it is complete when all operations before it have reached the target, and `signal` is
    /// sent then. One follows each put, and holds that put's `bytes` of credit. One with no bytes follows no put of
    /// its own, so it needs no flush.
    Flush {
        bytes: usize,
        signal: Option<(Selector, Record<'static>)>,
    },
}

impl Rma {
    /// The credit that it holds. The completion of a put only frees its source, so a put holds none.
    fn cost(&self) -> usize {
        match self {
            Self::Put(..) => 0,
            Self::Get(_, _, dest) => dest.len(),
            Self::Flush { bytes, .. } => *bytes,
        }
    }
}

/// What all connections of a worker share.
pub struct BackEnd {
    pub worker: Box<dyn Worker>,
    /// Whether the back end needs a flush to tell that a put has arrived.
    pub needs_flush: bool,
    /// The RMA credit that the connections hold.
    pub rma_bytes: usize,
}

#[derive(Default)]
pub struct Counts {
    /// The records that write, and how many of them are known to have been performed.
    pub writes: u64,
    pub writes_done: u64,
    /// The value of `writes` at the latest request. That request's reply will confirm so many.
    writes_at_last_request: u64,
    /// The replies that have come.
    pub replies: u64,
    /// The RMA operations that are complete.
    pub rma_done: u64,
    /// The stream's count of fences when it last used the connection, and the RMA operations and writes
    /// that came before that fence. A large put waits for those writes: see `outbound`.
    fences: u64,
    fenced_rma: u64,
    pub fenced_writes: u64,
}

pub struct Connection {
    pub pe: Pe,
    pub endpoint: Endpoint,
    pub counts: Counts,
    /// Whether it is in its worker's list of connections to advance.
    pub is_active: bool,
    /// Whether it is in its stream's list of connections that a quiet must look at.
    pub is_dirty: bool,
    /// The batch that is being filled, its header, and the region that it has selected.
    batch: Vec<u8>,
    pub header: Header,
    selector: Selector,
    /// The batches that the back end is still reading.
    sending: VecDeque<(Ticket, Vec<u8>)>,
    /// The open requests, each with the number of writes before it.
    requests: VecDeque<(OnReply, u64)>,
    /// The credit that `sending` and `requests` hold.
    bytes: usize,
    /// The RMA operations that are not complete, in order.
    rma: VecDeque<Rma>,
    /// The tickets of those at the front of `rma` that have been started, and the credit that they hold.
    rma_started: VecDeque<Ticket>,
    rma_bytes: usize,
}

impl Connection {
    pub fn new(pe: Pe, endpoint: Endpoint, header: Header) -> Self {
        Self {
            pe,
            endpoint,
            counts: Counts::default(),
            is_active: false,
            is_dirty: false,
            batch: vec![0; HEADER],
            header,
            selector: Selector::SYMMETRIC,
            sending: VecDeque::new(),
            requests: VecDeque::new(),
            bytes: 0,
            rma: VecDeque::new(),
            rma_started: VecDeque::new(),
            rma_bytes: 0,
        }
    }

    /// The bytes of records that have not been sent.
    #[inline]
    pub fn held(&self) -> usize {
        self.batch.len() - HEADER
    }

    /// The RMA operations that have been issued.
    #[inline]
    pub fn rma_issued(&self) -> u64 {
        self.counts.rma_done + self.rma.len() as u64
    }

    /// The requests that have been issued.
    pub fn requests_issued(&self) -> u64 {
        self.counts.replies + self.requests.len() as u64
    }

    /// Whether the back end is working on a send or an RMA operation.
    pub fn is_busy(&self) -> bool {
        !self.sending.is_empty() || !self.rma.is_empty()
    }

    /// Whether a request has still to get its reply.
    pub fn awaits_reply(&self) -> bool {
        !self.requests.is_empty()
    }

    /// Whether every operation is known to be complete at the target.
    pub fn is_quiet(&self) -> bool {
        self.rma.is_empty() && !self.awaits_reply() && self.counts.writes_done == self.counts.writes
    }

    /// Whether another operation may start, now that the stream has had `fences` fences. It must wait for
    /// credit, and for the RMA operations before the last fence. The first call after a fence records what came
    /// before that fence.
    #[inline]
    pub fn admits(&mut self, fences: u64) -> bool {
        if std::mem::replace(&mut self.counts.fences, fences) != fences {
            self.counts.fenced_rma = self.rma_issued();
            self.counts.fenced_writes = self.counts.writes;
        }
        self.counts.rma_done >= self.counts.fenced_rma
            && self.bytes + self.rma.len() * OVERHEAD < CREDIT
    }

    /// Selects the region of the next record.
    #[inline(always)]
    pub fn select(&mut self, selector: Selector) {
        if self.selector != selector {
            self.selector = selector;
            self.append(Record::Select(selector));
        }
    }

    /// Adds a record to the batch, and does not count it as a write or as a request.
    #[inline(always)]
    pub fn append(&mut self, record: Record) {
        record.write(&mut self.batch);
    }

    /// Adds a record that changes something on the target.
    #[inline(always)]
    pub fn write(&mut self, record: Record) {
        self.append(record);
        self.counts.writes += 1;
    }

    /// Adds a request, and returns what the count of replies will be once it has its own.
    pub fn request(&mut self, record: Record, on_reply: OnReply) -> u64 {
        self.append(record);
        self.bytes += on_reply.cost();
        self.requests.push_back((on_reply, self.counts.writes));
        self.counts.writes_at_last_request = self.counts.writes;
        self.requests_issued()
    }

    /// Requests an empty reply, which shows that the peer is there and has performed all records so far.
    pub fn ping(&mut self) {
        self.request(Record::Get { from: 0, len: 0 }, OnReply::Fill(Bytes::of_mut::<u8>(&mut [])));
    }

    /// Makes sure that a reply will come that confirms this many writes.
    pub fn confirm(&mut self, writes: u64) {
        if self.counts.writes_at_last_request < writes {
            self.ping();
        }
    }

    /// Counts a reply, and returns what is to be done with it, unless no request is open.
    pub fn take_reply(&mut self) -> Option<OnReply> {
        let (on_reply, writes) = self.requests.pop_front()?;
        self.bytes -= on_reply.cost();
        self.counts.replies += 1;
        self.counts.writes_done = writes;
        Some(on_reply)
    }

    /// Queues an RMA operation. [`Self::advance`] starts it when there is credit.
    ///
    /// # Safety
    /// Its bytes and its key are as [`Rma`] says, and a put is followed by its [`Rma::Flush`].
    pub unsafe fn queue(&mut self, rma: Rma) {
        self.rma.push_back(rma);
    }

    fn start_rma(&mut self, back_end: &mut BackEnd) -> Result<()> {
        for rma in self.rma.range(self.rma_started.len()..) {
            let (worker, endpoint) = (&mut back_end.worker, self.endpoint);
            self.rma_started.push_back(match *rma {
                Rma::Flush { bytes: 1.., .. } if back_end.needs_flush => worker.flush(endpoint)?,
                // Operations count as complete in the order of the queue, so this follows the earlier ones.
                Rma::Flush { .. } => Ticket::COMPLETE,
                _ if self.rma_bytes >= RMA_CREDIT || back_end.rma_bytes >= RMA_TOTAL => break,
                // SAFETY: the promise of the caller of `queue`.
                Rma::Put(to, key, source) => unsafe { worker.put(endpoint, to, key, source) }?,
                // SAFETY: as above.
                Rma::Get(from, key, dest) => unsafe { worker.get(endpoint, from, key, dest) }?,
            });
            self.rma_bytes += rma.cost();
            back_end.rma_bytes += rma.cost();
        }
        Ok(())
    }

    /// Sends the batch, if it has a record.
    pub fn transmit(&mut self, back_end: &mut BackEnd) -> Result<()> {
        if self.held() == 0 {
            return Ok(());
        }
        self.header.write(&mut self.batch);
        self.header.number += 1;
        // SAFETY: unless the send is complete at once, the batch is set aside with its ticket.
        let ticket = unsafe { back_end.worker.send(self.endpoint, &self.batch) };
        if let Ok(ticket) = ticket
            && ticket != Ticket::COMPLETE
        {
            self.bytes += self.batch.capacity() + OVERHEAD;
            self.sending.push_back((ticket, std::mem::take(&mut self.batch)));
        }
        self.batch.resize(HEADER, 0);
        self.selector = Selector::SYMMETRIC;
        ticket.map(drop)
    }

    /// Notes the operations that are complete, and sends and starts what was waiting for them.
    pub fn advance(&mut self, back_end: &mut BackEnd) -> Result<()> {
        while let Some((ticket, batch)) = self.sending.front()
            && back_end.worker.test(*ticket)?
        {
            self.bytes -= batch.capacity() + OVERHEAD;
            self.sending.pop_front();
        }
        loop {
            self.start_rma(back_end)?;
            match self.rma_started.front() {
                Some(&ticket) if back_end.worker.test(ticket)? => self.rma_started.pop_front(),
                _ => return Ok(()),
            };
            let rma = self.rma.pop_front().expect("it had a ticket");
            self.counts.rma_done += 1;
            self.rma_bytes -= rma.cost();
            back_end.rma_bytes -= rma.cost();
            if let Rma::Flush { signal: Some((selector, record)), .. } = rma {
                self.select(selector);
                self.write(record);
                // A signal that was issued before a fence stays before it.
                if self.counts.rma_done <= self.counts.fenced_rma {
                    self.counts.fenced_writes = self.counts.writes;
                }
                self.transmit(back_end)?;
            }
        }
    }
}
