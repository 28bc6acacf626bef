//! The puts and gets that one connection has given to the back end, or is about to.
//!
//! The back end completes them in any order. Here they count as *done* in the order of the queue, so one number says
//! how far the connection has come. A put is done when its source is free. It has arrived when a later marker
//! in the queue is done.

use super::bounce::{BounceBuffer, BounceBuffers, Share};
use super::wire::{Record, Selector};
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::transport::{
    Abilities, Endpoint, LocalKey, PutCompletion, RemoteAddress, Ticket, Worker,
};
use std::collections::VecDeque;

/// Flow control: the most bytes of RMA that the back end works on at once, for one connection and for a whole
/// worker. A back end that emulates RMA holds a copy of them. Further operations wait in the queue.
const CREDIT: usize = 4 << 20;
const WORKER_CREDIT: usize = 4 * CREDIT;
/// The longest put or get, so that several fit a connection's credit.
pub const PART: usize = CREDIT / 4;

/// What all connections of a worker share.
pub struct BackEnd {
    pub worker: Box<dyn Worker>,
    pub abilities: Abilities,
    /// Only RDMA needs them.
    bounce: Option<BounceBuffers>,
    /// The credit that the queues hold.
    rma_bytes: usize,
}

impl BackEnd {
    pub fn new(mut worker: Box<dyn Worker>, abilities: Abilities) -> Result<Self> {
        let bounce = abilities.is_rdma.then(|| BounceBuffers::new(&mut *worker)).transpose()?;
        Ok(Self { worker, abilities, bounce, rma_bytes: 0 })
    }
}

/// A record that is sent once the data before it has arrived.
pub type Trailer = Option<(Selector, Record<'static>)>;

/// The local buffer of a put or a get, and which of the two it is.
#[derive(Clone, Copy)]
pub enum Local<'a> {
    Source(Bytes<'a, Read>),
    Dest(Bytes<'a, Write>),
}

impl<'a> Local<'a> {
    pub fn bytes(self) -> Bytes<'a, Read> {
        match self {
            Self::Source(source) => source,
            Self::Dest(dest) => dest.readable(),
        }
    }

    pub fn part(self, skip: usize, len: usize) -> Self {
        match self {
            Self::Source(source) => Self::Source(source.part(skip, len)),
            Self::Dest(dest) => Self::Dest(dest.part(skip, len)),
        }
    }

    /// The part of `buffer` that takes this one's place. A source is copied into it.
    fn through(self, buffer: &BounceBuffer) -> Local<'static> {
        let part = buffer.bytes.part(0, self.bytes().len());
        let Self::Source(source) = self else { return Local::Dest(part) };
        part.copy_from(source);
        Local::Source(part.readable())
    }
}

enum Entry {
    /// A put or a get. With RDMA, a local buffer that has no key is copied through a bounce buffer.
    Transfer(RemoteAddress, Local<'static>, Option<LocalKey>),
    /// It is done when all earlier puts have arrived, and `signal` is sent then. It holds the credit for the `bytes` of
    /// the puts since the previous marker, and `last` is where the last of those went.
    Marker { bytes: usize, last: Option<RemoteAddress>, signal: Trailer },
}

impl Entry {
    fn cost(&self) -> usize {
        match self {
            Self::Transfer(_, Local::Source(_), _) => 0,
            Self::Transfer(_, Local::Dest(dest), _) => dest.len(),
            Self::Marker { bytes, .. } => *bytes,
        }
    }
}

#[derive(Default)]
pub struct RmaQueue {
    /// The entries that are not done.
    entries: VecDeque<Entry>,
    /// The tickets of those at the front that have been started, and the credit that they hold.
    started: VecDeque<(Ticket, Option<BounceBuffer>)>,
    bytes: usize,
    share: Share,
    done: u64,
    /// The bytes of the puts that no marker follows yet, and where the last of them went.
    open: Option<(usize, RemoteAddress)>,
}

impl RmaQueue {
    /// The entries that are not done.
    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether every put and get is complete at its target.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.open.is_none()
    }

    /// Frees the room for entries that it does not have now.
    pub fn shrink_to_fit(&mut self) {
        self.entries.shrink_to_fit();
        self.started.shrink_to_fit();
    }

    /// The entries that have ever been done.
    #[inline]
    pub fn done(&self) -> u64 {
        self.done
    }

    /// The entries that have ever been started. A put through a bounce buffer has freed its source by then.
    pub fn started(&self) -> u64 {
        self.done + self.started.len() as u64
    }

    /// The entries that have ever been queued.
    pub fn issued(&self) -> u64 {
        self.done + self.entries.len() as u64
    }

    /// Queues a put or a get, and returns [`Self::issued`] as of that entry.
    ///
    /// # Safety
    /// `local` lasts until the entry is done, or has been started if it is a put through a bounce buffer. The keys
    /// cover it until it is done. With RDMA and no local key, it fits a bounce buffer.
    pub unsafe fn push(
        &mut self,
        remote: RemoteAddress,
        local: Local,
        key: Option<LocalKey>,
    ) -> u64 {
        // SAFETY: the caller's promise.
        let local = unsafe { std::mem::transmute::<Local, Local<'static>>(local) };
        self.entries.push_back(Entry::Transfer(remote, local, key));
        let issued = self.issued();
        if let Local::Source(source) = local {
            let bytes = source.len() + self.open.map_or(0, |(bytes, _)| bytes);
            self.open = Some((bytes, remote));
            if bytes >= PART {
                self.close();
            }
        }
        issued
    }

    /// Queues a marker if the latest puts have none. Returns the value of [`Self::done`] at which all puts and gets
    /// so far are complete at their target. A flush is costly on a NIC, so a run of puts shares one marker.
    #[inline]
    pub fn close(&mut self) -> u64 {
        if self.open.is_some() {
            self.mark(None);
        }
        self.issued()
    }

    /// Queues a marker.
    pub fn mark(&mut self, signal: Trailer) {
        let (bytes, last) = self.open.take().unzip();
        self.entries.push_back(Entry::Marker { bytes: bytes.unwrap_or(0), last, signal });
    }

    /// Starts entries, as far as there are credit and bounce buffers.
    fn start(&mut self, back_end: &mut BackEnd, endpoint: Endpoint) -> Result<()> {
        let BackEnd { worker, abilities, bounce, rma_bytes } = back_end;
        for entry in self.entries.range(self.started.len()..) {
            let mut buffer = None;
            let ticket = match *entry {
                Entry::Marker { last: Some(_), .. }
                    if abilities.put_completion != PutCompletion::Arrived =>
                {
                    worker.flush(endpoint)?
                }
                Entry::Marker { .. } => Ticket::COMPLETE,
                _ if self.bytes >= CREDIT || *rma_bytes >= WORKER_CREDIT => break,
                Entry::Transfer(remote, mut local, mut key) => {
                    if let (Some(bounce), None) = (&mut *bounce, key) {
                        let Some(taken) = bounce.take(&mut self.share, local.bytes().len()) else {
                            break;
                        };
                        (local, key) = (local.through(&taken), Some(taken.key));
                        buffer = Some(taken);
                    }
                    // SAFETY: the promise of the caller of `push`. A bounce buffer is kept until the entry is done.
                    unsafe {
                        match local {
                            Local::Source(source) => worker.put((endpoint, remote), source, key)?,
                            Local::Dest(dest) => worker.get((endpoint, remote), dest, key)?,
                        }
                    }
                }
            };
            self.started.push_back((ticket, buffer));
            self.bytes += entry.cost();
            *rma_bytes += entry.cost();
        }
        Ok(())
    }

    /// Starts and finishes what it can. It stops early to return a signal that is now to be sent.
    pub fn advance(&mut self, back_end: &mut BackEnd, endpoint: Endpoint) -> Result<Trailer> {
        loop {
            self.start(back_end, endpoint)?;
            let (Some((ticket, buffer)), Some(entry)) =
                (self.started.front_mut(), self.entries.front_mut())
            else {
                return Ok(None);
            };
            if !back_end.worker.test(*ticket)? {
                return Ok(None);
            }
            if back_end.abilities.put_completion == PutCompletion::FlushAndGet
                && let Entry::Marker { last, .. } = entry
                && let Some((last, bounce)) = last.take().zip(back_end.bounce.as_ref())
            {
                let BounceBuffer { bytes: byte, key } = bounce.scratch;
                // SAFETY: a put has just used this address and its key, which is kept until this marker is done.
                *ticket = unsafe { back_end.worker.get((endpoint, last), byte, Some(key)) }?;
                continue;
            }
            if let Some((buffer, bounce)) = buffer.take().zip(back_end.bounce.as_mut()) {
                if let Entry::Transfer(_, Local::Dest(dest), _) = entry {
                    dest.copy_from(buffer.bytes.part(0, dest.len()));
                }
                bounce.give_back(&mut self.share, buffer);
            }
            self.bytes -= entry.cost();
            back_end.rma_bytes -= entry.cost();
            self.done += 1;
            self.started.pop_front();
            if let Some(Entry::Marker { signal: signal @ Some(_), .. }) = self.entries.pop_front() {
                return Ok(signal);
            }
        }
    }
}
