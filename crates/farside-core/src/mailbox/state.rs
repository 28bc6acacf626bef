//! One rank's side of a mailbox: filling batches, sending them, and handling or forwarding those that arrive.
//!
//! Invariant: no `RefCell` but the handler's own is borrowed while a handler runs, since the handler may send.

use super::grid::Grid;
use super::outbox::{BATCH_ALIGN, Batch, Cursor, Outbox};
use super::rings::Rings;
use crate::engine::Engine;
use crate::error::Result;
use std::cell::{Cell, RefCell};

/// An item that is to be forwarded follows a word that has the forwarder's link in its low bits, and the item's length above those.
pub const ENVELOPE: usize = size_of::<u32>();
const LINK_BITS: u32 = 12;
/// The most empty batches that are kept for reuse.
const SPARE_BATCHES: usize = 8;

/// Takes a batch: whole items, one after another, from an address that is a multiple of [`BATCH_ALIGN`].
pub type Handler<'a> = Box<dyn FnMut(&Mailbox, &[u8]) + 'a>;

thread_local!(static IS_HANDLING: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is in a handler.
pub fn is_handling() -> bool {
    IS_HANDLING.get()
}

/// A mailbox. It belongs to the thread that has created it.
pub struct Mailbox {
    /// By link.
    cursors: Box<[Cursor]>,
    outboxes: Box<[Outbox]>,
    /// By link: how many bytes of its oldest batch have been forwarded.
    forwarded: Box<[Cell<usize>]>,
    spare: RefCell<Vec<Batch>>,
    pub(super) grid: Grid,
    pub(super) rings: Rings,
    pub(super) engine: &'static Engine,
    /// The name of its team.
    pub(super) team: u64,
    /// `None` once the mailbox has been closed.
    pub(super) handler: RefCell<Option<Handler<'static>>>,
    /// The batches that this rank has closed, and those that it has handled or forwarded.
    pub(super) closed: Cell<u64>,
    pub(super) consumed: Cell<u64>,
}

impl Mailbox {
    pub(super) fn new(
        engine: &'static Engine,
        team: u64,
        (grid, rings): (Grid, Rings),
        handler: Handler<'static>,
    ) -> Self {
        fn each<T: Default>(grid: Grid) -> Box<[T]> {
            (0..grid.links()).map(|_| T::default()).collect()
        }
        Self {
            cursors: each(grid),
            outboxes: each(grid),
            forwarded: each(grid),
            spare: RefCell::default(),
            grid,
            rings,
            engine,
            team,
            handler: Some(handler).into(),
            closed: 0.into(),
            consumed: 0.into(),
        }
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.grid.size()
    }

    /// The cursor for each rank, or none at all if items may be forwarded. Taking bytes from one is the fastest way to send.
    #[inline]
    pub fn cursors(&self) -> &[Cursor] {
        if self.grid.is_direct() { &self.cursors } else { &[] }
    }

    /// Finds room for an item of `len` bytes for `rank`, which the caller must write before its next call. The address may be unaligned. Returns `None`
    /// if there is no such rank, or if the caller must first call [`Self::make_room`].
    #[inline]
    pub fn reserve(&self, rank: usize, len: usize) -> Option<*mut u8> {
        (rank < self.size()).then_some(())?;
        let (link, next) = self.grid.route(rank);
        let Some(next) = next else { return self.cursors[link].take(len) };
        let envelope = self.cursors[link].take(ENVELOPE + len)?;
        // SAFETY: the cursor has given out these bytes.
        unsafe { envelope.cast::<u32>().write_unaligned((len << LINK_BITS | next) as u32) };
        Some(envelope.wrapping_add(ENVELOPE))
    }

    /// Queues the batch that a link is filling, if it has one, and sends what there is credit for.
    pub(super) fn close_batch(&self, link: usize) -> Result<()> {
        let has_closed = self.outboxes[link].close(&self.cursors[link]);
        self.closed.update(|closed| closed + u64::from(has_closed));
        self.send(link).map(drop)
    }

    /// Gives a link an empty batch, unless it is filling one.
    pub(super) fn open_batch(&self, link: usize) {
        if !Outbox::is_open(&self.cursors[link]) {
            let spare = self.spare.borrow_mut().pop();
            let batch = spare.unwrap_or_else(|| Batch::new(self.rings.batch_len));
            self.outboxes[link].open(&self.cursors[link], batch);
        }
    }

    fn recycle(&self, batch: Batch) {
        let mut spare = self.spare.borrow_mut();
        if spare.len() < SPARE_BATCHES {
            spare.push(batch);
        }
    }

    /// Whether a link has batches that are waiting to leave.
    pub(super) fn has_backlog(&self, link: usize) -> bool {
        self.outboxes[link].has_backlog()
    }

    /// Whether every item that this rank has sent has left.
    pub(super) fn is_flushed(&self) -> bool {
        !self.cursors.iter().any(Outbox::is_open) && !self.outboxes.iter().any(Outbox::has_backlog)
    }

    /// Whether this rank has no item that is still to leave or to be handled. The mailbox has not been freed.
    pub fn is_drained(&self) -> bool {
        self.is_flushed() && self.rings.is_empty()
    }

    /// Closes the batches that are not full, where their links have no backlog. Returns whether there were any.
    pub(super) fn flush(&self) -> Result<bool> {
        let is_due =
            |&link: &usize| Outbox::is_open(&self.cursors[link]) && !self.has_backlog(link);
        let mut links = (0..self.cursors.len()).filter(is_due);
        links.try_fold(false, |_, link| self.close_batch(link).map(|()| true))
    }

    /// Sends a link's backlog as far as there is credit, and returns whether it has sent anything.
    fn send(&self, link: usize) -> Result<bool> {
        let (mut closed, mut has_sent) = (self.outboxes[link].closed.borrow_mut(), false);
        while !closed.is_empty() && link != self.grid.own_link() && self.rings.has_credit(link)? {
            if let Some(free) = self.rings.send(link, closed.pop_front().expect("it has one"))? {
                self.recycle(free);
            }
            has_sent = true;
        }
        Ok(has_sent)
    }

    fn handle(&self, items: &[u8]) {
        struct Handling;
        impl Drop for Handling {
            fn drop(&mut self) {
                IS_HANDLING.set(false);
            }
        }
        IS_HANDLING.set(true);
        let _handling = Handling;
        let _pause = self.engine.world.inspector().and_then(|inspector| inspector.pause_call());
        if let Some(handler) = self.handler.borrow_mut().as_mut().filter(|_| !items.is_empty()) {
            handler(self, items);
        }
    }

    /// Moves the items of a link's batch into the batches of their next links, until it meets one that has a backlog. Returns
    /// whether it has moved them all.
    fn forward(&self, link: usize, items: &[u8]) -> Result<bool> {
        let done = &self.forwarded[link];
        while let Some((envelope, rest)) = items[done.get()..].split_first_chunk() {
            let envelope = u32::from_ne_bytes(*envelope) as usize;
            let (next, item) = (envelope % (1 << LINK_BITS), &rest[..envelope >> LINK_BITS]);
            if let Some(place) = self.cursors[next].take(item.len()) {
                // SAFETY: the cursor has given out these bytes, in another batch than the item's.
                unsafe { place.copy_from_nonoverlapping(item.as_ptr(), item.len()) };
                done.update(|done| done + ENVELOPE + item.len());
            } else if self.has_backlog(next) {
                return Ok(false);
            } else {
                self.close_batch(next)?;
                self.open_batch(next);
            }
        }
        done.set(0);
        Ok(true)
    }

    /// Takes one turn on each link, and returns whether a batch has moved. This thread is in no handler.
    pub(super) fn serve(&self) -> Result<bool> {
        let (consumed, mut has_sent) = (self.consumed.get(), false);
        let own = self.outboxes[self.grid.own_link()].closed.borrow_mut().pop_front();
        if let Some(batch) = own {
            // It counts even if the handler panics.
            self.consumed.update(|consumed| consumed + 1);
            self.handle(&batch.bytes()[BATCH_ALIGN..]);
            self.recycle(batch);
        }
        for link in 0..self.cursors.len() {
            has_sent |= self.has_backlog(link) && self.send(link)?;
            // SAFETY: the items are last used before the release. A handler can neither serve nor free a mailbox.
            let Some(items) = (unsafe { self.rings.arrived(link) })? else { continue };
            if !self.grid.forwards(link) {
                self.handle(items);
            } else if !self.forward(link, items)? {
                continue;
            }
            self.consumed.update(|consumed| consumed + 1);
            self.rings.release(link)?;
        }
        Ok(has_sent || self.consumed.get() != consumed)
    }
}
