//! Channels: a ring of slots in the receiver's memory, built on put-with-signal and credits.
//!
//! Invariants:
//! - A PE's ring has one sender: the PE that claimed it in `open`.
//! - Message `k` takes slot `k % capacity`. The sender owns that slot from when its credits exceed
//!   `k - capacity` until it sets the slot's signal. The receiver then owns the slot until it
//!   raises the credits past `k`. Each change of owner is a release that the new owner acquires.

use crate::block::{Block, CACHE_LINE, element_size};
use crate::bounds::member;
use crate::error::{Error, ErrorKind, InRoutine, Result};
use crate::inspect;
use bytemuck::Pod;
use farside_core::api::{
    self, Bytes, Engine, Kind, Member, Pe, Purpose, Route, Signal, Span, Tag, Update, Write,
};
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

/// The offset of the word that counts how many of this PE's messages its receiver has consumed.
/// Each PE's block starts with this control word and the three below, and the slots follow.
const CREDITS: usize = 0;
/// Set when the receiver that this PE sends to is dropped.
const RECEIVER_GONE: usize = 8;
/// Set when the sender that this PE receives from is dropped.
const SENDER_GONE: usize = CACHE_LINE;
/// The number of the PE that sends to this one, plus 1. It is 0 if there is no sender.
const CLAIM: usize = CACHE_LINE + 8;
const SLOTS: usize = 2 * CACHE_LINE;

/// The state of a sender or a receiver.
///
/// A slot is a signal followed by the payload, so a short message fits one cache line. The signal
/// holds twice the message's length in bytes. Its low bit is set on even laps of the ring, which
/// tells a new message from the previous lap's.
struct End<'j, T> {
    block: Arc<Block<'j>>,
    peer: Pe,
    len: usize,
    capacity: usize,
    /// How many messages this end has sent or consumed. `slot` and `is_even_lap` locate the next.
    done: u64,
    slot: usize,
    is_even_lap: bool,
    element: PhantomData<fn(T) -> T>,
}

impl<T: Pod> End<'_, T> {
    const ALIGN: usize = if align_of::<T>() > CACHE_LINE { align_of::<T>() } else { CACHE_LINE };
    const HEADER: usize = 16usize.next_multiple_of(align_of::<T>());
    const FIRST_SLOT: usize = SLOTS.next_multiple_of(Self::ALIGN);

    #[inline(always)]
    fn route(&self) -> Route<'_> {
        self.block.engine.world.route()
    }

    /// Raises the peer's control word at `offset` by 1, to the value `to`, after this end's earlier
    /// reads and writes. Through a stream it adds 1 instead of storing `to`: updates may arrive in
    /// any order there, and only additions give the right result regardless.
    #[inline(always)]
    fn raise(&self, routine: &'static str, offset: usize, to: u64) {
        let word = self.block.span.part(offset, 8);
        api::order_writes();
        match word.direct(self.peer) {
            Some(word) => Signal::Set(to).send_bare(word.atomic::<u64>()),
            None => {
                let _call = inspect::enter_without_line(routine);
                self.route().perform(Signal::Add(1), word, self.peer);
            }
        }
    }

    #[inline(always)]
    fn own(&self, offset: usize) -> Bytes<'_, Write> {
        self.block.span.local().part(offset, 8)
    }

    /// The signal and the payload area of the next message's slot.
    #[inline(always)]
    fn next_slot(&self) -> [Span<'_, Write>; 2] {
        let payload = self.len * size_of::<T>();
        let start =
            Self::FIRST_SLOT + self.slot * (Self::HEADER + payload).next_multiple_of(Self::ALIGN);
        [self.block.span.part(start, 8), self.block.span.part(start + Self::HEADER, payload)]
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.done += 1;
        self.slot += 1;
        if self.slot == self.capacity {
            self.slot = 0;
            self.is_even_lap = !self.is_even_lap;
        }
    }

    /// If `waits`, calls `poll` until it returns a value. Otherwise calls `poll` once. `words` are
    /// the locations that `poll` reads, which an inspected job needs to know.
    #[inline(always)]
    #[track_caller]
    fn poll<R: Copy>(
        &self,
        routine: &'static str,
        waits: bool,
        words: [Bytes<Write>; 2],
        poll: impl Fn() -> Option<R>,
    ) -> Option<R> {
        let _call = inspect::enter_watching::<u64, 2>(routine, || words.map(Bytes::readable));
        let waiter = self.block.engine.waiter();
        if waits {
            let peer = self.peer;
            let waiter = api::described(waiter, move |_| (routine, format!(" for {peer}")));
            return api::wait_until(waiter, poll, |found| found.is_some()).or_end_job(routine);
        }
        let found = poll();
        waiter.tested(found.is_some()).or_end_job(routine);
        found
    }

    #[cold]
    fn closed(&self, routine: &str) -> Error {
        Error::new(ErrorKind::Closed, routine, format_args!("{} has dropped its end", self.peer))
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>, name: &str) -> fmt::Result {
        let Self { peer, len, capacity, .. } = self;
        f.debug_struct(name)
            .field("peer", &peer.0)
            .field("len", len)
            .field("capacity", capacity)
            .finish()
    }
}

/// A PE's sender and receiver for one channel. It may have either, both or neither.
pub type Ends<'j, T> = (Option<Sender<'j, T>>, Option<Receiver<'j, T>>);

/// Implements [`Job::channel`](crate::Job::channel). Collective.
#[track_caller]
pub fn open<T: Pod>(
    engine: &Engine,
    len: usize,
    capacity: usize,
    to: Option<usize>,
) -> Result<Ends<'_, T>> {
    const ROUTINE: &str = "Job::channel";
    // `member` is not called in a closure, so that its panic reports the caller's line.
    let peer = member(engine.world.pe_set(), to.unwrap_or(0));
    let to = to.and(Some(peer));
    assert!(capacity > 0, "a channel needs room for at least one message");
    let align = End::<T>::ALIGN;
    let message = len.saturating_mul(element_size::<T>());
    let slot = message.saturating_add(End::<T>::HEADER).checked_next_multiple_of(align);
    let bytes =
        slot.unwrap_or(usize::MAX).saturating_mul(capacity).saturating_add(End::<T>::FIRST_SLOT);
    // The PEs must agree on the slot layout. The allocation compares their alignments, but equal
    // alignments do not imply equal header sizes, so the purpose includes the header.
    let purpose = Purpose::Channel { message, header: End::<T>::HEADER };
    let block = Arc::new(Block::new(ROUTINE, engine, purpose, bytes, align)?);

    let claim = Update::CompareSwap(0, engine.me().0 as u64 + 1);
    let contested =
        to.filter(|&to| engine.world.route().perform(claim, block.span.part(CLAIM, 8), to) != 0);
    let contested_plus_1 = contested.map_or(0, |pe| pe.0 + 1);
    let [_, highest] =
        engine.world.extremes(Tag::new(Kind::Heap, 3), contested_plus_1).in_routine(ROUTINE)?;
    if let Some(pe) = highest.checked_sub(1) {
        let problem = format_args!("several PEs send to PE {pe}; give each a channel of its own");
        return Err(Error::new(ErrorKind::InvalidInput, ROUTINE, problem));
    }
    let from = block.span.local().part(CLAIM, 8).load::<usize>().checked_sub(1).map(Pe);
    let end = |peer| End {
        block: block.clone(),
        peer,
        len,
        capacity,
        done: 0,
        slot: 0,
        is_even_lap: true,
        element: PhantomData,
    };
    Ok((to.map(end).map(Sender), from.map(end).map(Receiver)))
}

/// The sending end of a [channel](crate::Job::channel). Dropping it closes the channel; the
/// receiver still gets the messages that were already sent.
pub struct Sender<'j, T: Pod>(End<'j, T>);

impl<T: Pod> Sender<'_, T> {
    /// Whether this end now owns the next slot, for a message of `len` elements.
    #[inline(always)]
    #[track_caller]
    fn acquire(&self, routine: &'static str, len: usize, waits: bool) -> Result<bool> {
        let end = &self.0;
        assert!(len <= end.len, "a message of {len} elements is past the channel's {}", end.len);
        let (credits, gone) = (end.own(CREDITS), end.own(RECEIVER_GONE));
        let is_open = || match gone.load::<u64>() {
            0 => (end.done - credits.load::<u64>() < end.capacity as u64).then_some(true),
            _ => Some(false),
        };
        match end.poll(routine, waits, [credits, gone], is_open) {
            Some(false) => Err(end.closed(routine)),
            found => Ok(found.is_some()),
        }
    }

    #[inline(always)]
    fn signal(&self, len: usize) -> Signal {
        Signal::Set(((len * size_of::<T>()) as u64) << 1 | u64::from(self.0.is_even_lap))
    }

    /// Sends `message`, after waiting for room.
    ///
    /// # Errors
    /// If the receiver was dropped.
    ///
    /// # Panics
    /// If the message is longer than the channel allows.
    #[inline]
    #[track_caller]
    pub fn send(&mut self, message: &[T]) -> Result<()> {
        self.acquire("Sender::send", message.len(), true)?;
        let [word, payload] = self.0.next_slot();
        let source = Bytes::of(message);
        let signal = self.signal(message.len());
        let peer = self.0.peer;
        match word.direct(peer) {
            Some(word) => {
                api::put_signal(payload.part(0, source.len()).on(peer), source, word, signal)
            }
            None => crate::location::put_signal(
                "Sender::send",
                self.0.route().off_node(payload.offset(), peer),
                source,
                word.offset(),
                signal,
            ),
        }
        self.0.advance();
        Ok(())
    }

    /// Whether the next send would return without waiting.
    #[inline]
    #[must_use]
    #[track_caller]
    pub fn is_ready(&self) -> bool {
        self.acquire("Sender::is_ready", 0, false).unwrap_or(true)
    }

    /// Like [`send`](Self::send), but `fill` writes the message's `len` elements, whose initial
    /// values are unspecified. If the receiver is on this node, `fill` writes directly into the
    /// receiver's memory.
    #[inline]
    #[track_caller]
    pub fn send_with(&mut self, len: usize, fill: impl FnOnce(&mut [T])) -> Result<()> {
        self.acquire("Sender::send_with", len, true)?;
        let [Some(word), Some(payload)] = self.0.next_slot().map(|span| span.direct(self.0.peer))
        else {
            let mut message = vec![T::zeroed(); len];
            fill(&mut message);
            return self.send(&message);
        };
        // SAFETY: this end owns the slot, which holds at least `len` aligned elements of plain
        // data.
        fill(unsafe { std::slice::from_raw_parts_mut(payload.start().cast(), len) });
        self.signal(len).send_after_payload(word.atomic::<u64>());
        self.0.advance();
        Ok(())
    }

    /// The PE that receives.
    pub fn pe(&self) -> usize {
        self.0.peer.0
    }
}

impl<T: Pod> Drop for Sender<'_, T> {
    fn drop(&mut self) {
        self.0.route().fence();
        self.0.raise("Sender::drop", SENDER_GONE, 1);
    }
}

impl<T: Pod> fmt::Debug for Sender<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.describe(f, "Sender")
    }
}

/// The receiving end of a [channel](crate::Job::channel). Dropping it closes the channel.
pub struct Receiver<'j, T: Pod>(End<'j, T>);

impl<'j, T: Pod> Receiver<'j, T> {
    /// The bytes in the next message, or `None` if it has not arrived and `waits` is false.
    #[inline(always)]
    #[track_caller]
    fn acquire(&self, routine: &'static str, waits: bool) -> Result<Option<usize>> {
        let end = &self.0;
        let (word, gone) = (end.next_slot()[0].local(), end.own(SENDER_GONE));
        let arrived = || {
            // Read the closed flag first. In the other order, a message sent just before the sender
            // was dropped could be missed.
            let is_closed = gone.load::<u64>() != 0;
            let signal = word.load::<usize>();
            let bytes = (signal & 1 == usize::from(end.is_even_lap)).then_some(signal >> 1);
            (is_closed || bytes.is_some()).then_some(bytes)
        };
        match end.poll(routine, waits, [word, gone], arrived) {
            Some(None) => Err(end.closed(routine)),
            found => Ok(found.flatten()),
        }
    }

    /// Waits for the next message, and returns a view of it in the channel's buffer.
    ///
    /// # Errors
    /// If the sender was dropped, and no message is left.
    #[inline]
    #[track_caller]
    pub fn recv(&mut self) -> Result<Message<'_, 'j, T>> {
        let bytes = self.acquire("Receiver::recv", true)?.expect("the wait is over");
        Ok(Message { end: &mut self.0, bytes })
    }

    /// Like [`recv`](Self::recv), but returns `None` instead of waiting.
    #[inline]
    #[track_caller]
    pub fn try_recv(&mut self) -> Result<Option<Message<'_, 'j, T>>> {
        let bytes = self.acquire("Receiver::try_recv", false)?;
        Ok(bytes.map(|bytes| Message { end: &mut self.0, bytes }))
    }

    /// The PE that sends.
    pub fn pe(&self) -> usize {
        self.0.peer.0
    }
}

impl<T: Pod> Drop for Receiver<'_, T> {
    fn drop(&mut self) {
        self.0.raise("Receiver::drop", RECEIVER_GONE, 1);
    }
}

impl<T: Pod> fmt::Debug for Receiver<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.describe(f, "Receiver")
    }
}

/// A received message, which dereferences to a slice. Dropping it gives its slot back to the
/// sender. If a message is leaked instead, the next receive returns it again.
pub struct Message<'a, 'j, T: Pod> {
    end: &'a mut End<'j, T>,
    bytes: usize,
}

impl<T: Pod> Message<'_, '_, T> {
    #[inline(always)]
    fn elements(&self) -> *mut [T] {
        let payload = self.end.next_slot()[1].local();
        let start = payload.part(0, self.bytes).start().cast();
        std::ptr::slice_from_raw_parts_mut(start, self.bytes / size_of::<T>())
    }
}

impl<T: Pod> Deref for Message<'_, '_, T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the receiver owns the slot until `drop`, and it holds aligned plain data.
        unsafe { &*self.elements() }
    }
}

impl<T: Pod> DerefMut for Message<'_, '_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.elements() }
    }
}

impl<T: Pod> Drop for Message<'_, '_, T> {
    #[inline]
    fn drop(&mut self) {
        self.end.advance();
        self.end.raise("Message::drop", CREDITS, self.end.done);
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for Message<'_, '_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
