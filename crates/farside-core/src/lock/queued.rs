//! The lock of a job with several nodes: a [queue](super::queue) of PEs, whose head holds the lock.
//!
//! One half of the lock's word is the queue's tail on the lock's *home* PE, and is unused on the
//! others. The other half is each PE's entry. A PE has only that one entry, so its threads take
//! turns to use it, by tickets in its spare bits. A PE's id in the queue is its number plus 1.
//!
//! Invariant: when no thread is in a call on the lock or holds it, the word is zero on every PE and
//! no message about it is under way. So the program may free or move a lock that is not held.

use super::queue::Member;
use crate::error::Result;
use crate::limits::MAX_JOB;
use crate::pe::Pe;
use crate::progress::waiter::{Awaited, Wait};
use crate::sync::atomic::{AtomicU32, Ordering::*};

/// The fields of an entry, from its low bits up: the successor's id, whether this PE holds the lock,
/// how many of its threads have a ticket, and the ticket whose turn it is.
const SUCCESSOR: u32 = HELD - 1;
const HELD: u32 = 1 << 21;
const THREAD: u32 = HELD << 1;
const TURN: u32 = THREAD * TICKETS;
/// Tickets count modulo this. If all but one are in use, further threads wait for one, in no order.
const TICKETS: u32 = 32;

const _: () = assert!(MAX_JOB <= SUCCESSOR as usize && TURN.leading_zeros() == TICKETS.ilog2() - 1);

fn threads(entry: u32) -> u32 {
    entry / THREAD % TICKETS
}

/// The PEs' copies of a lock's word. Each atomic acquires and releases, and is complete on return.
pub trait Copies {
    /// This PE.
    fn me(&self) -> Pe;
    /// This PE's entry.
    fn entry(&self) -> &AtomicU32;
    /// Writes the tail, and returns what it held.
    fn swap_tail(&self, id: u32) -> u32;
    /// Clears the tail if it holds `id`, and returns what it held. This PE's puts are complete
    /// before the tail changes.
    fn clear_tail(&self, id: u32) -> u32;
    /// Sets the tail to `id` if it is 0, and returns what it held.
    fn claim_tail(&self, id: u32) -> u32;
    /// Sets bits in the entry of `pe`. With `unlocks`, this PE's puts are complete before that.
    fn set_bits(&self, pe: Pe, bits: u32, unlocks: bool);
}

/// One lock, as one PE sees it.
pub struct QueuedLock<C>(pub C);

impl<C: Copies> Member for QueuedLock<C> {
    fn swap_tail(&self) -> u32 {
        self.0.swap_tail(self.id())
    }

    fn clear_tail(&self) -> bool {
        self.0.clear_tail(self.id()) == self.id()
    }

    fn link(&self, predecessor: u32) {
        self.0.set_bits(Pe(predecessor as usize - 1), self.id(), false);
    }

    fn promote(&self, successor: u32) {
        self.0.set_bits(Pe(successor as usize - 1), HELD, true);
    }

    fn successor(&self) -> u32 {
        self.load() & SUCCESSOR
    }

    fn is_promoted(&self) -> bool {
        self.is_held()
    }
}

impl<C: Copies> QueuedLock<C> {
    fn id(&self) -> u32 {
        self.0.me().0 as u32 + 1
    }

    fn load(&self) -> u32 {
        self.0.entry().load(Acquire) // Pairs with `Copies::set_bits` and with `pass_turn`.
    }

    /// Draws a ticket, unless `limit` threads have one.
    fn draw_ticket(&self, limit: u32) -> Option<u32> {
        let draw = |entry| (threads(entry) < limit).then(|| entry + THREAD);
        // Pairs with `pass_turn`.
        let entry = self.0.entry().fetch_update(Acquire, Relaxed, draw).ok()?;
        Some((entry / TURN + threads(entry)) % TICKETS)
    }

    /// Gives the entry, which is not in the queue, to this PE's next thread.
    fn pass_turn(&self) {
        let pass = |entry| match threads(entry) {
            1 => Some(0),
            _ => Some((entry & !(SUCCESSOR | HELD)).wrapping_add(TURN - THREAD)),
        };
        let _ = self.0.entry().fetch_update(Release, Relaxed, pass);
    }

    /// Whether this PE holds the lock.
    pub fn is_held(&self) -> bool {
        self.load() & HELD != 0
    }

    /// Waits for this thread's turn on this PE, and then for this PE's turn.
    pub fn acquire(&self, waiter: &impl Wait) -> Result<()> {
        let mut ticket = None;
        waiter.until(Awaited::Anyone, || {
            ticket = ticket.or_else(|| self.draw_ticket(TICKETS - 1));
            ticket == Some(self.load() / TURN)
        })?;
        if !self.join(waiter)? {
            self.0.entry().fetch_or(HELD, Relaxed);
        }
        Ok(())
    }

    /// Takes the lock if nobody holds or awaits it.
    pub fn try_acquire(&self) -> bool {
        if self.draw_ticket(1).is_none() {
            return false;
        }
        let is_free = self.0.claim_tail(self.id()) == 0;
        if is_free {
            self.0.entry().fetch_or(HELD, Relaxed);
        } else {
            self.pass_turn();
        }
        is_free
    }

    /// Releases the lock, which this PE holds.
    pub fn release(&self, waiter: &impl Wait) -> Result<()> {
        if let Some(successor) = self.leave(waiter)? {
            self.promote(successor);
        }
        self.pass_turn();
        Ok(())
    }
}
