//! A connection: what one stream of this PE has outstanding on one other PE.
//!
//! Records travel in batches, and the target performs them in order. Other transfers go beside them as
//! RMA, in no order. So the connection counts how many of each kind have been issued and how many are
//! complete, and ordering one kind after the other means waiting for a counter.

use super::rma_queue::{BackEnd, RmaQueue};
use super::wire::{HEADER, Header, Record, Selector};
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Write};
use crate::memory::regions::RegionId;
use crate::pe::Pe;
use crate::transport::{Endpoint, Ticket};
use std::collections::VecDeque;

/// Flow control. The origin limits itself, and the target grants nothing: once a connection has this many bytes
/// of unfinished sends and awaited replies, it is *out of credit*, and new operations wait.
const CREDIT: usize = 256 << 10;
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

#[derive(Default)]
pub struct Counts {
    /// The records that write, and how many of them are known to have been performed.
    pub writes: u64,
    pub writes_done: u64,
    /// The value of `writes` at the latest record that was for another PE. See `relay`.
    pub relayed_writes: u64,
    /// The value of `writes` at the latest request. That request's reply will confirm so many.
    writes_at_last_request: u64,
    /// The value of `writes` at the latest quiet, and whether that quiet had just one write to confirm.
    writes_at_last_quiet: u64,
    quiets_each_write: bool,
    /// The replies that have come.
    pub replies: u64,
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
    pub rma: RmaQueue,
    /// What the count of replies will be once the latest request for a key has its own.
    pub key_reply: u64,
    /// Whether the batch is to end with a ping.
    pub confirms_batch: bool,
    /// The number of the next message at the last [`Self::trim`].
    number_at_trim: u64,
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
            rma: RmaQueue::default(),
            key_reply: 0,
            confirms_batch: false,
            number_at_trim: 0,
        }
    }

    /// The bytes of records that have not been sent.
    #[inline]
    pub fn held(&self) -> usize {
        self.batch.len() - HEADER
    }

    /// The requests that have been issued.
    pub fn requests_issued(&self) -> u64 {
        self.counts.replies + self.requests.len() as u64
    }

    /// Whether the back end is working on a send or an RMA operation.
    pub fn is_busy(&self) -> bool {
        !self.sending.is_empty() || !self.rma.is_empty()
    }

    /// Whether a record for another PE is not yet known to have been performed.
    pub fn is_relaying(&self) -> bool {
        self.counts.writes_done < self.counts.relayed_writes
    }

    /// Frees the buffers, unless a message has been sent since the last call.
    pub fn trim(&mut self) {
        if std::mem::replace(&mut self.number_at_trim, self.header.number) == self.header.number {
            self.batch.shrink_to_fit();
            self.sending.shrink_to_fit();
            self.requests.shrink_to_fit();
            self.rma.shrink_to_fit();
        }
    }

    /// The bytes of the buffer for batches.
    #[cfg(test)]
    pub fn buffer_size(&self) -> usize {
        self.batch.capacity()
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
            self.counts.fenced_rma = self.rma.close();
            self.counts.fenced_writes = self.counts.writes;
        }
        self.rma.done() >= self.counts.fenced_rma && self.bytes + self.rma.len() * OVERHEAD < CREDIT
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

    /// Makes sure that a reply will come that confirms all writes, for a quiet.
    pub fn confirm_all(&mut self) {
        let Counts { writes, writes_at_last_quiet, quiets_each_write, .. } = &mut self.counts;
        *quiets_each_write = *writes == std::mem::replace(writes_at_last_quiet, *writes) + 1;
        self.confirm(self.counts.writes);
    }

    /// Requests the key for an offset of the selected region, and returns [`Self::key_reply`].
    pub fn request_key(&mut self, at: u64) -> u64 {
        let on_reply = OnReply::LearnKey(self.selector.region, at);
        self.key_reply = self.request(Record::KeyRequest { at }, on_reply);
        self.key_reply
    }

    /// Counts a reply, and returns what is to be done with it, unless no request is open.
    pub fn take_reply(&mut self) -> Option<OnReply> {
        let (on_reply, writes) = self.requests.pop_front()?;
        self.bytes -= on_reply.cost();
        self.counts.replies += 1;
        self.counts.writes_done = writes;
        Some(on_reply)
    }

    /// Sends the batch, if it has a record.
    pub fn transmit(&mut self, back_end: &mut BackEnd) -> Result<()> {
        if self.held() == 0 {
            return Ok(());
        }
        // A program that has followed one write with a quiet will probably do so again. Asking now saves it a message.
        let Counts { writes, writes_at_last_quiet, quiets_each_write, .. } = self.counts;
        if std::mem::take(&mut self.confirms_batch)
            || quiets_each_write && writes == writes_at_last_quiet + 1
        {
            self.confirm(self.counts.writes);
        }
        let max_message = back_end.abilities.max_message;
        let mut batch = std::mem::take(&mut self.batch);
        let outcome = if batch.len() <= max_message {
            self.send(back_end, &mut batch, false)
        } else {
            let mut pieces = batch[HEADER..].chunks(max_message - HEADER).peekable();
            std::iter::from_fn(|| Some((pieces.next()?, pieces.peek().is_some()))).try_for_each(
                |(piece, continues)| {
                    self.send(back_end, &mut [&[0; HEADER], piece].concat(), continues)
                },
            )
        };
        batch.resize(HEADER, 0);
        (self.batch, self.selector) = (batch, Selector::SYMMETRIC);
        outcome
    }

    /// Sends a message that has room for its header. It takes the buffer if the back end still needs that.
    #[inline]
    fn send(
        &mut self,
        back_end: &mut BackEnd,
        message: &mut Vec<u8>,
        continues: bool,
    ) -> Result<()> {
        Header { continues, ..self.header }.write(message);
        self.header.number += 1;
        // SAFETY: unless the send is complete at once, the message is set aside with its ticket.
        let ticket = unsafe { back_end.worker.send(self.endpoint, message) }?;
        if ticket != Ticket::COMPLETE {
            self.bytes += message.capacity() + OVERHEAD;
            self.sending.push_back((ticket, std::mem::take(message)));
        }
        Ok(())
    }

    /// Notes the operations that are complete, and sends and starts what was waiting for them.
    pub fn advance(&mut self, back_end: &mut BackEnd) -> Result<()> {
        while let Some((ticket, batch)) = self.sending.front()
            && back_end.worker.test(*ticket)?
        {
            self.bytes -= batch.capacity() + OVERHEAD;
            self.sending.pop_front();
        }
        while let Some((selector, signal)) = self.rma.advance(back_end, self.endpoint)? {
            self.select(selector);
            self.write(signal);
            // A signal that was issued before a fence stays before it.
            if self.rma.done() <= self.counts.fenced_rma {
                self.counts.fenced_writes = self.counts.writes;
            }
            self.transmit(back_end)?;
        }
        Ok(())
    }
}
