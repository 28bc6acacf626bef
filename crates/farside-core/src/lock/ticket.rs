//! The lock of a job on one node: a ticket lock in the two halves of PE 0's copy of a 64-bit word.
//!
//! Invariant: `next - serving` threads hold or await the lock, and the thread whose ticket equals
//! `serving` holds it. Tickets are drawn in order of arrival, so the lock is fair. A word of zero
//! is an unlocked lock.

use crate::error::{Error, Result};
use crate::kernel::bytes::{Bytes, Write};
use crate::progress::waiter::{Awaited, Wait};
use crate::sync::atomic::AtomicU32;
use crate::sync::atomic::Ordering::*;

/// One lock, in a job on one node.
pub struct Lock<'a> {
    pub(crate) address: usize,
    pub(crate) next: &'a AtomicU32,
    pub(crate) serving: &'a AtomicU32,
}

impl<'a> Lock<'a> {
    /// The lock in `word`, which is PE 0's copy of the word at `address`.
    #[inline(always)]
    pub fn in_word(word: Bytes<'a, Write>, address: usize) -> Self {
        let half = |offset| word.part(offset, 4).atomic::<u32>();
        Self { address, next: half(0), serving: half(4) }
    }

    /// Waits for this thread's turn.
    #[inline]
    pub fn acquire(&self, waiter: &impl Wait) -> Result<()> {
        let ticket = self.next.fetch_add(1, Relaxed);
        // Pairs with the store in `release`.
        waiter.until(Awaited::Turn(ticket), || self.serving.load(Acquire) == ticket)
    }

    /// Takes the lock if nobody holds or awaits it.
    #[inline]
    pub fn try_acquire(&self) -> bool {
        let ticket = self.serving.load(Acquire); // Pairs with the store in `release`.
        self.next.compare_exchange(ticket, ticket.wrapping_add(1), Relaxed, Relaxed).is_ok()
    }

    /// Releases the lock. The next holder sees everything that this thread has written.
    #[inline]
    pub fn release(&self, waiter: &impl Wait) -> Result<()> {
        let ticket = self.serving.load(Relaxed);
        if self.next.load(Relaxed) == ticket {
            return Err(Error::LockNotHeld(self.address));
        }
        self.serving.store(ticket.wrapping_add(1), Release); // Pairs with the loads above.
        waiter.notify_turn(ticket.wrapping_add(1));
        Ok(())
    }
}
