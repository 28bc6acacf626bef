//! How batches cross a link: by notified puts into a ring of slots in the receiver's window, which returns credits.
//!
//! Invariant: batch `k` of a link takes slot `k % SLOTS`. The sender owns that slot from when it has credit for batch `k`
//! until its notification. The receiver then owns the slot until it gives credit for batch `k + SLOTS`.

use super::grid::Grid;
use super::outbox::{BATCH_ALIGN, Batch};
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Write};
use crate::window::{LockType, Members, Transfer, Window, WindowMemory, WindowRegistry};
use std::cell::Cell;
use std::sync::Arc;

const SLOTS: u64 = 4;
/// One credit frees this many slots.
const CREDIT: u64 = 2;

/// The batches of one link.
#[derive(Default)]
struct Counts {
    sent: Cell<u64>,
    /// How many may be sent, beyond the first [`SLOTS`].
    allowed: Cell<u64>,
    consumed: Cell<u64>,
    /// By slot: the batch that the network may still be reading.
    in_flight: [Cell<Option<Batch>>; SLOTS as usize],
}

/// Link `l` has two notification counters: `2 * l` counts the batches that have arrived, and the next one the credits.
pub struct Rings {
    window: Arc<Window>,
    memory: Bytes<'static, Write>,
    grid: Grid,
    /// The bytes in a slot.
    pub batch_len: usize,
    counts: Box<[Counts]>,
}

impl Rings {
    /// Makes the rings. The call is collective.
    pub fn create(
        registry: &'static WindowRegistry,
        members: Members,
        grid: Grid,
        batch_len: usize,
    ) -> Result<Self> {
        let memory = WindowMemory::Allocated(grid.links() * SLOTS as usize * batch_len, 4096);
        let window = Window::create(registry, members, Ok((memory, 1)))?;
        window.set_counters(2 * grid.links())?;
        window.lock_all(LockType::Unchecked)?;
        let counts = (0..grid.links()).map(|_| Counts::default()).collect();
        Ok(Self { memory: window.shared(window.rank())?, window, grid, batch_len, counts })
    }

    /// Frees the rings. The call is collective.
    pub fn free(&self) -> Result<()> {
        self.window.unlock_all()?;
        self.window.close().map(|()| self.window.dispose())
    }

    /// A number that changes whenever a batch or a credit arrives.
    pub fn activity(&self) -> u64 {
        (0..2 * self.counts.len()).map(|counter| self.window.peek_notifications(counter)).sum()
    }

    /// Whether every batch that has arrived has been released.
    pub fn is_empty(&self) -> bool {
        let mut links = self.counts.iter().enumerate();
        links
            .all(|(link, counts)| self.window.peek_notifications(2 * link) == counts.consumed.get())
    }

    /// Whether a counter has reached `threshold`. If it has, the checker and the tracer hear of that.
    #[inline]
    fn has_reached(&self, counter: usize, threshold: u64) -> Result<bool> {
        if self.window.peek_notifications(counter) < threshold {
            return Ok(false);
        }
        self.window.await_notifications(counter, threshold).map(|_| true)
    }

    fn slot(&self, link: usize, number: u64) -> usize {
        (link * SLOTS as usize + (number % SLOTS) as usize) * self.batch_len
    }

    /// # Safety
    /// `data` lasts until it has arrived, or until a flush.
    unsafe fn put(&self, rank: usize, offset: usize, data: &[u8], counter: usize) -> Result<()> {
        let transfer = Transfer::put((rank, offset), Bytes::of(data));
        // SAFETY: the caller's promise.
        unsafe { self.window.start_transfer(&transfer, Some(counter)) }
    }

    /// Whether a link may send another batch.
    pub fn has_credit(&self, link: usize) -> Result<bool> {
        let Counts { sent, allowed, .. } = &self.counts[link];
        if sent.get() == SLOTS + allowed.get()
            && self.has_reached(2 * link + 1, allowed.get() / CREDIT + 1)?
        {
            allowed.update(|allowed| allowed + CREDIT);
        }
        Ok(sent.get() < SLOTS + allowed.get())
    }

    /// Sends a batch on a link that has credit. Returns a batch whose memory is free again: on a node this one, and otherwise the
    /// one that had its slot before. So a put to another node is never waited for.
    pub fn send(&self, link: usize, batch: Batch) -> Result<Option<Batch>> {
        let (Counts { sent, in_flight, .. }, (rank, back)) =
            (&self.counts[link], self.grid.peer(link));
        let number = sent.replace(sent.get() + 1);
        // SAFETY: the batch is kept until a flush, or until a credit shows that it has arrived.
        let outcome = unsafe { self.put(rank, self.slot(back, number), batch.bytes(), 2 * back) };
        if outcome.is_err()
            || self.window.is_inspected()
            || self.window.ranks_on_node().binary_search(&rank).is_ok()
        {
            return outcome.and(self.window.flush_local(Some(rank))).map(|()| Some(batch));
        }
        Ok(in_flight[(number % SLOTS) as usize].replace(Some(batch)))
    }

    /// The items of the link's oldest batch that has not been released, if one has arrived.
    ///
    /// # Safety
    /// The result is not used after the link's next [`Self::release`], nor after [`Self::free`].
    #[inline]
    pub unsafe fn arrived(&self, link: usize) -> Result<Option<&[u8]>> {
        let number = self.counts[link].consumed.get();
        if !self.has_reached(2 * link, number + 1)? {
            return Ok(None);
        }
        let slot = self.memory.part(self.slot(link, number), self.batch_len);
        let items = slot.part(BATCH_ALIGN, slot.part(0, 8).load());
        // SAFETY: this rank owns the slot until `release`, by the module's invariant.
        Ok(Some(unsafe { std::slice::from_raw_parts(items.start(), items.len()) }))
    }

    /// Gives the slot of that batch back.
    pub fn release(&self, link: usize) -> Result<()> {
        let consumed = &self.counts[link].consumed;
        consumed.update(|consumed| consumed + 1);
        if !consumed.get().is_multiple_of(CREDIT) {
            return Ok(());
        }
        let (rank, back) = self.grid.peer(link);
        // SAFETY: there is no data.
        unsafe { self.put(rank, 0, &[], 2 * back + 1) }
    }
}

impl Drop for Rings {
    /// Ends the use of the batches in flight, if the rings have not been freed.
    fn drop(&mut self) {
        let _ = self.window.unlock_all();
    }
}
