//! A link: what one stream of this PE has under way to one other PE.
//!
//! Records go in batches, which the target does in order. Large transfers go beside them as RMA, in no
//! order. So each kind has a pair of counters, and ordering is waiting for a counter.

use super::wire::{HEADER, Header, Reader, Record};
use crate::error::{Error, Result};
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::memory::Offset;
use crate::pe::Pe;
use crate::transport::ucx::{Endpoint, Key, Operation, Worker};
use std::collections::{HashMap, VecDeque};

/// What a link may have waiting to be sent, or to be answered, before its users wait.
const WINDOW: usize = 256 << 10;
/// The bytes of RMA that UCX may be working on, for one link and for all of a PE's. Where UCX emulates RMA, it holds
/// a copy of them. Further operations wait their turn in the link.
pub const RMA_WINDOW: usize = 4 << 20;
const RMA_TOTAL: usize = 4 * RMA_WINDOW;
/// What an open question or a transfer counts for in that, besides its data.
const OVERHEAD: usize = 64;

/// Where an answer goes.
pub enum Question {
    /// To these bytes, which last until then.
    Data(Bytes<'static, Write>),
    /// The same, unless it is empty, because a service has refused.
    Reply(Bytes<'static, Write>),
    /// It is the key of this segment.
    Key(Offset),
}

impl Question {
    fn weight(&self) -> usize {
        OVERHEAD + if let Self::Data(dest) | Self::Reply(dest) = self { dest.len() } else { 0 }
    }
}

/// Memory of the peer that RMA can reach.
#[derive(Clone, Copy)]
pub struct Segment {
    pub address: u64,
    pub len: usize,
    pub key: Key,
}

/// An RMA operation. Its local bytes last until it has ended, and its key covers its remote address.
pub enum Rma {
    Put(u64, Key, Bytes<'static, Read>),
    Get(u64, Key, Bytes<'static, Write>),
    /// It ends when the earlier puts have arrived, of which the last had this many bytes. The record is then sent.
    Flush(usize, Option<Record<'static>>),
}

impl Rma {
    /// The bytes that have arrived at its end. The end of a put only frees its source.
    fn bytes(&self) -> usize {
        match self {
            Self::Put(..) => 0,
            Self::Get(_, _, dest) => dest.len(),
            Self::Flush(bytes, _) => *bytes,
        }
    }
}

pub struct Link {
    pub pe: Pe,
    pub endpoint: Endpoint,
    /// That of the next batch.
    header: Header,
    batch: Vec<u8>,
    /// Batches that UCX is still reading, and their bytes.
    sending: VecDeque<(Operation, Vec<u8>)>,
    sending_bytes: usize,

    /// The records that write, and how many of them the last question follows.
    pub writes: u64,
    writes_asked: u64,
    /// The open questions, each with the writes before it, and what they weigh.
    questions: VecDeque<(Question, u64)>,
    question_bytes: usize,
    pub answers: u64,
    /// The writes that are known to be done.
    pub writes_done: u64,

    /// The RMA operations that have not ended, what UCX has made of the first few, and the bytes of those.
    flights: VecDeque<Rma>,
    started: VecDeque<Operation>,
    flight_bytes: usize,
    pub landed: u64,
    pub segments: HashMap<Offset, Segment>,

    /// The stream's count of fences when it last used the link, and what came before that fence.
    fences: u64,
    pub fenced_flights: u64,
    pub fenced_writes: u64,

    /// Whether it is in the network's lists of links to advance, and in its stream's of links to quiet.
    pub is_active: bool,
    pub is_dirty: bool,
}

impl Link {
    pub fn new(pe: Pe, endpoint: Endpoint, header: Header) -> Self {
        let (sending, sending_bytes, writes, writes_asked, questions, question_bytes) =
            Default::default();
        let (answers, writes_done, flights, started, flight_bytes, landed, segments) =
            Default::default();
        let (fences, fenced_flights, fenced_writes, is_active, is_dirty) = Default::default();
        let batch = vec![0; HEADER];
        Self {
            pe,
            endpoint,
            header,
            batch,
            sending,
            sending_bytes,
            writes,
            writes_asked,
            questions,
            question_bytes,
            answers,
            writes_done,
            flights,
            started,
            flight_bytes,
            landed,
            segments,
            fences,
            fenced_flights,
            fenced_writes,
            is_active,
            is_dirty,
        }
    }

    /// The bytes of records that have not been sent.
    #[inline]
    pub fn held(&self) -> usize {
        self.batch.len() - HEADER
    }

    /// The RMA operations that have been launched.
    #[inline]
    pub fn launched(&self) -> u64 {
        self.landed + self.flights.len() as u64
    }

    /// The questions that have been asked.
    pub fn asked(&self) -> u64 {
        self.answers + self.questions.len() as u64
    }

    /// Whether UCX is working on it.
    pub fn is_busy(&self) -> bool {
        !self.sending.is_empty() || !self.flights.is_empty()
    }

    /// Whether a question is still to be answered.
    pub fn is_asking(&self) -> bool {
        !self.questions.is_empty()
    }

    /// Whether everything has been done by the target.
    pub fn is_quiet(&self) -> bool {
        self.flights.is_empty() && self.questions.is_empty() && self.writes_done == self.writes
    }

    /// Whether another operation may start, after `fences` fences of the stream.
    #[inline]
    pub fn admits(&mut self, fences: u64) -> bool {
        if std::mem::replace(&mut self.fences, fences) != fences {
            (self.fenced_flights, self.fenced_writes) = (self.launched(), self.writes);
        }
        let weight = self.sending_bytes + self.question_bytes + self.flights.len() * OVERHEAD;
        self.landed >= self.fenced_flights && weight < WINDOW
    }

    /// Adds a record that a quiet need not wait for.
    #[inline(always)]
    pub fn tell(&mut self, record: Record) {
        record.write(&mut self.batch);
    }

    /// Adds a record that changes something on the target.
    #[inline(always)]
    pub fn write(&mut self, record: Record) {
        self.tell(record);
        self.writes += 1;
    }

    /// Adds a record that will be answered, and returns what `answers` will then be.
    pub fn ask(&mut self, record: Record, question: Question) -> u64 {
        self.tell(record);
        self.question_bytes += question.weight();
        self.questions.push_back((question, self.writes));
        self.writes_asked = self.writes;
        self.asked()
    }

    /// Asks for nothing, which shows that the peer is there and has done all so far.
    pub fn ping(&mut self) {
        self.ask(
            Record::Get { from: Offset(0), len: 0 },
            Question::Data(Bytes::of_mut::<u8>(&mut [])),
        );
    }

    /// Makes sure that an answer will come that follows this many writes.
    pub fn confirm(&mut self, writes: u64) {
        if self.writes_asked < writes {
            self.ping();
        }
    }

    /// Takes the answer to the oldest question.
    pub fn answer(&mut self, worker: &mut Worker, data: Bytes<Read>) -> Result<()> {
        let malformed = || Error::Malformed(self.pe);
        let (question, writes) = self.questions.pop_front().ok_or_else(malformed)?;
        self.question_bytes -= question.weight();
        match question {
            Question::Data(dest) | Question::Reply(dest) if dest.len() == data.len() => {
                dest.copy_from(data)
            }
            Question::Reply(_) if data.is_empty() => {}
            Question::Data(_) | Question::Reply(_) => return Err(malformed()),
            Question::Key(start) => {
                let mut bytes = vec![0; data.len()];
                Bytes::of_mut(&mut bytes).copy_from(data);
                let mut reader = Reader(&bytes);
                let (address, len) = reader.word().zip(reader.word()).ok_or_else(malformed)?;
                // SAFETY: the peer is of this job, and packed it for this question.
                let key = unsafe { worker.unpack(self.endpoint, reader.0) }?;
                self.segments.insert(start, Segment { address, len: len as usize, key });
            }
        }
        (self.answers, self.writes_done) = (self.answers + 1, writes);
        Ok(())
    }

    /// Takes an RMA operation, which [`Self::reap`] starts when its turn has come.
    ///
    /// # Safety
    /// It is as [`Rma`] says.
    pub unsafe fn launch(&mut self, rma: Rma) {
        self.flights.push_back(rma);
    }

    /// Starts the operations that fit the windows. `total` counts the bytes of all links.
    fn start(&mut self, worker: &mut Worker, total: &mut usize) {
        for rma in self.flights.range(self.started.len()..) {
            let is_full = self.flight_bytes >= RMA_WINDOW || *total >= RMA_TOTAL;
            self.started.push_back(match *rma {
                Rma::Flush(..) => worker.flush(self.endpoint),
                _ if is_full => return,
                // SAFETY: the promise of the caller of `launch`.
                Rma::Put(to, key, source) => unsafe { worker.put(self.endpoint, to, key, source) },
                // SAFETY: as above.
                Rma::Get(from, key, dest) => unsafe { worker.get(self.endpoint, from, key, dest) },
            });
            self.flight_bytes += rma.bytes();
            *total += rma.bytes();
        }
    }

    /// Sends the batch, if it has a record.
    pub fn transmit(&mut self, worker: &mut Worker) -> Result<()> {
        if self.held() == 0 {
            return Ok(());
        }
        self.header.write(&mut self.batch);
        self.header.number += 1;
        // SAFETY: unless the operation ends at once, the bytes are set aside with it.
        let mut operation = unsafe { worker.send(self.endpoint, &self.batch) };
        let outcome = worker.outcome(&mut operation);
        if outcome.is_none() {
            self.sending_bytes += self.batch.capacity() + OVERHEAD;
            self.sending.push_back((operation, std::mem::take(&mut self.batch)));
        }
        self.batch.resize(HEADER, 0);
        outcome.unwrap_or(Ok(()))
    }

    /// Notes the operations that have ended, and sends and starts what was waiting for them.
    pub fn reap(&mut self, worker: &mut Worker, total: &mut usize) -> Result<()> {
        while let Some(outcome) =
            self.sending.front_mut().and_then(|(send, _)| worker.outcome(send))
        {
            self.sending_bytes -=
                self.sending.pop_front().map_or(0, |(_, batch)| batch.capacity() + OVERHEAD);
            outcome?;
        }
        loop {
            self.start(worker, total);
            let Some(outcome) = self.started.front_mut().and_then(|oldest| worker.outcome(oldest))
            else {
                return Ok(());
            };
            outcome?;
            self.started.pop_front();
            let rma = self.flights.pop_front().expect("it has just ended");
            self.landed += 1;
            self.flight_bytes -= rma.bytes();
            *total -= rma.bytes();
            if let Rma::Flush(_, Some(record)) = rma {
                self.write(record);
                if self.landed <= self.fenced_flights {
                    self.fenced_writes = self.writes;
                }
                self.transmit(worker)?;
            }
        }
    }
}
